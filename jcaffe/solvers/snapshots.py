"""Snapshots: a weights file and a solver state, both of which Caffe reads."""

import contextlib
import functools
import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jcaffe import formats
from jcaffe.data.disk import check_disk_space
from jcaffe.errors import FormatError, SolverError, add_error_location, emit_warning
from jcaffe.formats.overwrite import find_overwrites
from jcaffe.graph import ParameterTree
from jcaffe.net import Net
from jcaffe.registry import flatten_blobs
from jcaffe.registry.values import is_floating
from jcaffe.runtime.executor import merge_state
from jcaffe.schema import SolverParameter
from jcaffe.solvers import extra
from jcaffe.solvers.compatibility import USE_WEIGHTS_HINT, check_snapshot_format, restore_rule_state
from jcaffe.solvers.lock import lock_prefix
from jcaffe.solvers.optimizer import OptimizerState, make_caffe_rule
from jcaffe.solvers.rules import RuleState
from jcaffe.solvers.run_files import RestoredSnapshot, RunFiles
from jcaffe.solvers.stepping import Run

CHANGE_PREFIX_HINT = "Choose another snapshot_prefix, or rename the input"


def check_finite(run: Run, source: str) -> None:
    """Raise if a weight, a statistic or one of Caffe's histories is NaN or infinite."""
    parts = {"params": run.params, "state": run.state}
    if isinstance(run.opt.rule, RuleState):  # Other optimisers may hold an infinity by design.
        parts["history"] = run.opt.rule.history  # type: ignore[assignment]
    for name, tree in parts.items():
        for path, value in extra.flatten_by_path(tree).items():
            if not np.isfinite(value).all():
                raise SolverError(
                    f"{source}: {name}{path} is not finite after {int(run.iter)} iterations"
                )


def _compute_run_crc32(run: Run) -> int:
    crc = 0
    for array in extra.flatten_by_path(run).values():
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc


def find_weights(state: Path, learned_net: str, root: Path) -> Path:
    """Return the path of the weights file that belongs to the solver state ``state``."""
    # Search the state's directory first: if the snapshot was moved or renamed, a later run may
    # have written different weights at the original path.
    sibling_name = state.name.replace(".solverstate", ".caffemodel")
    name = PureWindowsPath(learned_net).name  # It splits at both slashes and backslashes.
    for candidate in (state.parent / sibling_name, state.parent / name, root / learned_net):
        if candidate != state and os.path.isfile(candidate):
            return candidate
    raise ValueError(
        f'learned_net is "{learned_net}", which exists neither there nor in {state.parent}'
    )


class Snapshots:
    """Names, writes and reads one solver's snapshots."""

    def __init__(
        self, cfg: SolverParameter, net: Net, root: Path, files: RunFiles, is_custom: bool
    ) -> None:
        self.files = files
        self._conflicts: tuple[int, dict[int, str]] | None = None
        self._renamed_iterations: set[int] = set()
        self.cfg, self.net, self.root, self.is_custom = cfg, net, root, is_custom
        self._learnable = net.plan.saved_refs
        self._solver_type = None if is_custom else cfg.type
        file = None if cfg.source.startswith("<") else Path(cfg.source)
        self.prefix = cfg.snapshot_prefix
        if not self.prefix and file:
            # The path is relative to the working directory, which may differ from `root`.
            solver_path = file if root == Path.cwd() else file.absolute()
            self.prefix = str(solver_path.with_suffix(""))
        elif self.prefix and os.path.isdir(root / self.prefix):
            self.prefix = os.path.join(self.prefix, file.stem if file else "solver")

    def get_paths(self, iteration: int) -> tuple[str, str]:
        """Return the paths of the weights file and the state file, relative to ``root``."""
        if not self.prefix:
            raise SolverError(f"{self.cfg.source}: snapshots need a snapshot_prefix")
        stem = f"{self.prefix}_iter_{iteration}" + "_1" * (iteration in self._renamed_iterations)
        suffix = ".h5" * (self.cfg.snapshot_format == "HDF5")
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def check_format(self) -> None:
        """Raise unless Caffe could load all of a snapshot in this ``snapshot_format``."""
        copy_count = max(self._history_count, 1 + self.cfg.snapshot_diff)
        with add_error_location(self.cfg.source, SolverError):
            check_snapshot_format(self.cfg.snapshot_format, self.net.plan, copy_count)

    @contextlib.contextmanager
    def lock(self, *, other_processes_only: bool = False) -> Iterator[None]:
        """Reject other jobs with this prefix inside the block. Raises if one is running."""
        stem = self.root / f"{self.prefix}_iter"
        with contextlib.ExitStack() as stack:
            with add_error_location(
                f'{self.cfg.source}: snapshot_prefix "{self.prefix}"', SolverError
            ):
                stack.enter_context(lock_prefix(stem, None if other_processes_only else self))
            yield

    @contextlib.contextmanager
    def reserve(self, first: int, last: int, saves_last: bool) -> Iterator[None]:
        """Check and lock the snapshots of a run from iteration ``first`` to ``last``.

        A scheduled snapshot that would overwrite an input is an error. An unscheduled one, as after
        a signal, gets another name, so that the training is not lost.
        """
        with contextlib.ExitStack() as stack:
            if self.cfg.snapshot or saves_last:
                stack.enter_context(self.lock())
            conflicts = self._find_conflicts()
            for iteration, message in conflicts.items():
                is_periodic = self.cfg.snapshot and iteration % self.cfg.snapshot == 0
                if (is_periodic and first < iteration <= last) or (
                    saves_last and iteration == last
                ):
                    raise SolverError(message)
            stack.callback(setattr, self, "_renamed_iterations", self._renamed_iterations)
            self._renamed_iterations = set(conflicts)
            yield

    def _find_conflicts(self) -> dict[int, str]:
        """Return an error message for each iteration whose snapshot would overwrite an input."""
        if not self.prefix:
            return {}
        if self._conflicts and self._conflicts[0] == self.files.revision:
            return self._conflicts[1]
        directory = (self.root / self.get_paths(0)[0]).parent
        names = os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else []
        saved_iterations = {
            int(m[1]) for name in names if (m := re.search(r"_iter_(\d+)\.[^_]+$", name))
        }
        if self.files.restored:
            saved_iterations.discard(self.files.restored.iteration)  # `write` skips these files.
        iterations: dict[Any, int] = {
            self.root / name: number
            for number in sorted(saved_iterations)
            for name in self.get_paths(number)
        }
        conflicts = {
            iterations[output]: f"{self.cfg.source}: the snapshot at iteration "
            f"{iterations[output]} would overwrite the input {source}. {CHANGE_PREFIX_HINT}"
            for output, source in find_overwrites(iterations, self.files.list_inputs(iterations))
        }
        self._conflicts = self.files.revision, conflicts
        return conflicts

    def check_writable(self) -> None:
        """Raise if the prefix or the format would make a snapshot fail after training."""
        self.check_format()
        path = self.root / self.get_paths(self.cfg.max_iter)[1]
        try:
            with contextlib.suppress(FileNotFoundError):
                path.stat()  # This raises another OSError if the name is too long.
            with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(b"\0")
            element_count = sum(math.prod(ref.shape) for ref in self._learnable)
            check_disk_space(path.parent, 4 * element_count * (1 + self._history_count))
        except (OSError, ValueError) as error:
            raise SolverError(
                f'{self.cfg.source}: snapshot_prefix "{self.prefix}": cannot write in '
                f"{path.parent}: {getattr(error, 'strerror', None) or error}"
            ) from error

    def write(self, run: Run, diffs: ParameterTree | None) -> None:
        """Write the weights file, then the state file that refers to it."""
        self.check_format()
        weights_name, state_name = self.get_paths(int(run.iter))
        paths = self._select_paths(run, self.root / weights_name, self.root / state_name)
        diffs = diffs or jax.tree.map(np.zeros_like, run.params) if self.cfg.snapshot_diff else None
        # Caffe can resume a custom optimiser's run too, with its own rule and an empty history.
        trees = [None] * self._history_count if self.is_custom else run.opt.rule.history
        history = [
            formats.StoredBlob(
                np.asarray(ref.read(tree, {}))
                if tree and ref.kind == "param"
                else np.zeros(ref.shape, np.float32)
            )
            for tree in trees
            for ref in self._learnable
        ]
        optimizer = extra.flatten_by_path(run.opt.rule) if self.is_custom else None
        unsaved = extra.flatten_by_path(self._get_unsaved_state(run.state))
        positions = self.files.get_positions(int(run.iter))
        crc = self._compute_weights_crc32(run.params, run.state)
        extra_state = extra.encode(
            extra.ExtraState(run.key, crc, unsaved, optimizer, self._solver_type, positions)
        )
        state = formats.SolverState(
            int(run.iter), weights_name, history, int(run.opt.current_step), extra_state
        )
        with self.lock():
            if self.root / weights_name in paths:
                self.net.save(self.root / weights_name, run.params, run.state, diffs)
            if self.root / state_name in paths:
                formats.write_solver_state(self.root / state_name, state)

    def _select_paths(self, run: Run, *paths: Path) -> list[Path]:
        """Return ``paths``, excluding those from which an identical ``run`` was restored."""
        selected, restored = list(paths), self.files.restored
        is_same_iteration = restored and restored.iteration == run.iter
        if restored and is_same_iteration and restored.run_crc32 == _compute_run_crc32(run):
            sources = (restored.weights_path, restored.state_path)
            selected = [
                path
                for path, source in zip(paths, sources, strict=True)
                if not any(find_overwrites([path], [source]))
            ]
        with add_error_location(self.cfg.source):
            formats.check_overwrite(selected, self.files.list_inputs(selected), CHANGE_PREFIX_HINT)
        return selected

    def read(self, path: Path, make_run: Any, dtype: DTypeLike) -> Run:
        """Return the run in a snapshot. ``start(params, state, key)`` builds the initial run."""
        stored = formats.read_solver_state(path)
        with add_error_location(path, FormatError):
            if stored.iter < 0 or stored.current_step < 0:
                raise ValueError("iter and current_step must not be negative")
            extra_state = extra.decode(stored.extra) if stored.extra else None
            weights = find_weights(path, stored.learned_net, self.root)
        # The checksum is of float32 values, which a narrower dtype would change.
        blobs = self.net.load(weights, dtype=jnp.promote_types(dtype, jnp.float32))
        params, state = jax.tree.map(lambda x: x.astype(dtype) if is_floating(x) else x, blobs)
        run: Run = make_run(params, state, extra_state.key if extra_state else None)
        count = np.int32(stored.iter)
        with add_error_location(path, SolverError):
            rule = restore_rule_state(run, stored, extra_state, self._solver_type, self.net.plan)
            if extra_state and extra_state.weights_crc32 != self._compute_weights_crc32(*blobs):
                raise ValueError(
                    f"the weights in {weights} are not those that this state was saved with: the "
                    f"checksum differs. {USE_WEIGHTS_HINT}"
                )
        opt = OptimizerState(count, np.int32(stored.current_step), rule)  # type: ignore[arg-type]
        state = (
            self._restore_unsaved_state(path, run.state, extra_state) if extra_state else run.state
        )
        run = run._replace(state=state, opt=opt, iter=count)  # type: ignore[arg-type]
        restored = RestoredSnapshot(
            stored.iter, weights.absolute(), path.absolute(), _compute_run_crc32(run)
        )
        self.files.resume(restored, extra_state.writer_positions if extra_state else {})
        return run

    def _restore_unsaved_state(
        self, path: Path, state: ParameterTree, extra_state: extra.ExtraState
    ) -> ParameterTree:
        unsaved = self._get_unsaved_state(state)
        shapes = {k: v.shape for k, v in extra.flatten_by_path(unsaved).items()}
        # A carry has the size of the last batch, which need not be the size that the net declares.
        carries = [ref.owner for ref in self.net.plan.parameter_refs if ref.kind == "carry"]
        for name in (
            k for layer, blob in carries for k in extra.flatten_by_path({layer: {blob: 0}})
        ):
            if name in extra_state.state:
                shapes[name] = extra_state.state[name].shape[:1] + shapes[name][1:]
        matching = {k: v for k, v in extra_state.state.items() if v.shape == shapes.get(k)}
        if missing := sorted(shapes.keys() - matching.keys()):
            emit_warning(
                f"{path}: state{missing[0]} is absent or has another shape, so it is reinitialised"
            )
        return merge_state(state, extra.restore_leaves(unsaved, matching))

    @functools.cached_property
    def _history_count(self) -> int:
        return len(jax.eval_shape(make_caffe_rule(self.cfg).init, {}).history)

    def _get_unsaved_state(self, state: ParameterTree) -> ParameterTree:
        """Return the part of ``state`` that a weights file does not store, as flat dicts."""
        saved = {ref.owner for ref in self._learnable}
        return {
            layer: {
                name: x for name, x in flatten_blobs(tree).items() if (layer, name) not in saved
            }
            for layer, tree in state.items()
        }

    def _compute_weights_crc32(self, params: ParameterTree, state: ParameterTree) -> int:
        crc = 0
        for ref in self._learnable:
            crc = zlib.crc32(np.ascontiguousarray(ref.read(params, state), "<f4").data, crc)
        return crc
