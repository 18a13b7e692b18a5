"""`Solver`: Caffe's solver, as pure functions of a `Run` and a loop around them."""

import collections
import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jcaffe import formats
from jcaffe._utils.cached_jit import CachedJit
from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.errors import SolverError, add_error_location, describe_value, emit_warning
from jcaffe.formats.files import FilePath, check_path
from jcaffe.graph import ParameterTree
from jcaffe.net import Inputs, Net
from jcaffe.net.options import check_argument_types
from jcaffe.runtime.call_arguments import check_key, check_weights_dtype
from jcaffe.schema import SolverParameter
from jcaffe.solvers import arguments, extra, feeds, given_nets, initialization, report
from jcaffe.solvers.debug import MagnitudeReporter
from jcaffe.solvers.evaluation import TestNetEvaluator
from jcaffe.solvers.history import History, Record, to_record_outputs
from jcaffe.solvers.loop import Callback, Loop
from jcaffe.solvers.optimizer import CustomOptimizer, build_optimizer, compute_next_rate
from jcaffe.solvers.replicas import Replicas
from jcaffe.solvers.run_files import RunFiles
from jcaffe.solvers.settings import (
    apply_overrides,
    build_nets,
    check_settings,
    count_test_batches,
    get_test_length,
)
from jcaffe.solvers.signals import Signals
from jcaffe.solvers.snapshots import Snapshots, check_finite
from jcaffe.solvers.stepping import Metrics, Run, StepBatches, Stepper, derive_pass_key


class Solver:
    """Trains a net according to Caffe's solver settings. The weights are stored in a `Run`.

    Args:
        settings: A `Net` to train, or the parsed solver settings. A net keeps its layers and
            options, and is switched to the train phase. The settings ``net``, ``net_param``,
            ``train_net`` and ``test_net`` also accept a `Net`.
        root: The base directory of relative paths in the settings and the nets. The default is
            the ``root`` of the net in ``settings``, or else the working directory.
        optimizer: An optax optimiser to replace Caffe's rule and rate, or a function such as
            ``optax.adam`` that makes one from the settings' schedule. Clipping, weight decay and
            the net's multipliers still apply.
        mesh: A `jax.sharding.Mesh`, or a list of devices, each of which takes a full batch.
        keep_diffs: Add ``"diffs"``, the negated weight updates, to a step's metrics.
        shapes, engines, backward, compute_dtype, optimise: As for `Net`, for every net. None
            keeps each net's own value.
        evidence: Weights files that select forks' layers, besides those in the settings.
        changes: Settings that replace the file's, such as ``max_iter=100``.

    Attributes:
        net, test_nets: The training net and the test nets.
        optimizer: The complete update, as an optax transformation of the mean gradient.
        history: The losses and test scores that `solve` has recorded.
    """

    def __init__(
        self,
        settings: Net | SolverParameter | None = None,
        optimizer: CustomOptimizer | None = None,
        *,
        root: FilePath | None = None,
        mesh: Mesh | Sequence[Any] | None = None,
        keep_diffs: bool = False,
        shapes: Mapping[str, Sequence[int]] | None = None,
        engines: Mapping[str, str] | None = None,
        backward: Literal["hand", "auto"] | None = None,
        compute_dtype: DTypeLike | None = None,
        optimise: bool | None = None,
        evidence: Sequence[FilePath] = (),
        **changes: Any,
    ) -> None:
        check_not_forked()
        has_settings = isinstance(settings, SolverParameter)
        settings, changes, given = given_nets.extract_nets(settings, changes)
        from_keywords = given.train is not None and not has_settings
        with add_error_location(settings.source, SolverError):
            check_argument_types(root=root or ".", shapes=shapes, engines=engines)
            arguments.check_mesh(mesh)
            self.settings = cfg = apply_overrides(settings, changes)
            arguments.check_optimizer(optimizer)
            check_settings(cfg, given)
            if from_keywords:
                given_nets.check_optimizer_choice(changes, optimizer)
        self._has_max_iter = not from_keywords or "max_iter" in changes
        base_directory = Path(root or (given.train.root if given.train and from_keywords else "."))
        self.root = base_directory.absolute()
        # A resume does not need the settings' weights, and `init` reports a missing file.
        evidence = [
            *filter(os.path.isfile, self._list_weights_files()),
            *arguments.parse_weights_files(evidence),
        ]
        options = {
            "engines": engines,
            "weights": [x for path in evidence for x in formats.read_weights(path)] or None,
            "backward": backward,
            "compute_dtype": compute_dtype,
            "optimise": optimise,
            "root": None if root is None else self.root,
        }
        options = {name: value for name, value in options.items() if value is not None}
        self.net, *self.test_nets = build_nets(cfg, given, base_directory, shapes or {}, options)
        if not self.net.plan.loss_weights:
            emit_warning(f"{self.net.definition.source}: the training net has no loss to minimise")
        self.replicas = Replicas(mesh, self.net.plan)
        with add_error_location(cfg.source, SolverError):
            self.optimizer = build_optimizer(cfg, self.net, optimizer)
        self._has_rate = optimizer is None or callable(optimizer)
        self.stepper = Stepper(
            cfg,
            self.net,
            self.optimizer,
            self.replicas,
            has_rate=self._has_rate,
            keep_diffs=keep_diffs or cfg.snapshot_diff,
        )
        self.files = RunFiles(cfg, [self.net, *self.test_nets], self.replicas)
        self.snapshots = Snapshots(cfg, self.net, self.root, self.files, optimizer is not None)
        self._evaluators = [
            TestNetEvaluator(net, self.net.plan, i) for i, net in enumerate(self.test_nets)
        ]
        self.magnitudes = MagnitudeReporter(self.net)
        self._compute_next_rate = jax.jit(functools.partial(compute_next_rate, cfg))
        self.history = History(tests=[[] for _ in self.test_nets])

    @classmethod
    def from_prototxt(cls, path: FilePath, **options: Any) -> "Solver":
        """Create a solver from a prototxt file.

        Args:
            path: The solver prototxt.
            **options: Keyword arguments of `Solver`, including settings to override.

        Returns:
            The solver.
        """
        return cls(formats.read_solver(path), **options)

    @classmethod
    def from_string(cls, text: str, **options: Any) -> "Solver":
        """Create a solver from prototxt text.

        Args:
            text: The solver settings. Snapshots are written only if it sets ``snapshot_prefix``.
            **options: Keyword arguments of `Solver`, including settings to override.

        Returns:
            The solver.
        """
        return cls(formats.parse_solver(text), **options)

    def init(
        self,
        key: jax.Array | None = None,
        *,
        weights: FilePath | Sequence[FilePath] | None = None,
        dtype: DTypeLike = jnp.float32,
        partial: bool = False,
    ) -> Run:
        """Initialise the weights and the optimiser state.

        Args:
            key: The random key of the run. By default it is derived from ``random_seed``.
            weights: Files to fine-tune, loaded in order. They replace the ``weights`` setting.
            dtype: The dtype of the weights.
            partial: Warn instead of raising if a learnable layer that only a test net has is in no
                weights file. The caller is then expected to replace its filler values.

        Returns:
            A run at iteration 0.
        """
        check_not_forked()
        if weights is None:
            files = self._list_weights_files()
        else:
            files = arguments.parse_weights_files(weights)
        check_weights_dtype(dtype)
        key = self._resolve_key(key)
        with self.replicas.propagate_errors():
            params, state = initialization.init_blobs(
                self.net, self._evaluators, key, files, dtype, partial
            )
            self.files.add_inputs(files)
        return self.replicas.replicate(self._make_run(params, state, key))

    def _list_weights_files(self) -> list[Path]:
        names = [name.strip() for entry in self.settings.weights for name in entry.split(",")]
        return [self.root / name for name in names if name]

    def _resolve_key(self, key: Any) -> jax.Array:
        if key is None:
            seed = self.settings.random_seed
            seed = seed if seed >= 0 else int(self.replicas.all_reduce_max(secrets.randbits(31)))
            return jax.random.key(seed)
        check_key(key, SolverError)
        return key if extra.is_key(key) else jax.random.wrap_key_data(key)

    def _make_run(self, params: ParameterTree, state: ParameterTree, key: jax.Array) -> Run:
        opt = CachedJit(self.optimizer.init)(params)
        # No buffer is the caller's or appears twice, so the run can be donated.
        return Run(params, self.replicas.add_device_carries(state), opt, key.copy(), opt.count + 0)

    def step(
        self, run: Run, batch: StepBatches, *, rate: Any = None, donate: bool = False
    ) -> tuple[Run, Metrics]:
        """Run one iteration. It is pure, and works under `jax.jit`, `jax.vmap` and `lax.scan`.

        Args:
            run: The training state.
            batch: A dict of the net's inputs, which is split along axis 0 among the ``iter_size``
                passes and then among the devices; or a list with one dict per pass.
            rate: A scalar learning rate that overrides ``lr_policy``.
            donate: Update the weights in place, as `solve` does. This invalidates ``run``.

        Returns:
            The next run and a dict of metrics, with the scalars ``"loss"`` and ``"rate"``, the last
            pass's ``"outputs"``, and ``"faults"``, for `Net.raise_faults` after a compiled loop.
        """
        check_not_forked()
        arguments.check_run(run)
        arguments.check_batch(self.net, batch)
        run, metrics = self.stepper.step(run, batch, rate, donate=donate)
        self.net.raise_faults(metrics["faults"])
        return run, metrics

    def gradients(self, run: Run, batch: StepBatches) -> tuple[ParameterTree, Run, Metrics]:
        """Compute the gradients of one iteration, which is the first half of `step`.

        Args:
            run: The training state.
            batch: The inputs, as for `step`.

        Returns:
            The mean gradient, shaped like ``run.params``; the run with its new ``state``; and the
            metrics, without ``"rate"``.
        """
        check_not_forked()
        arguments.check_run(run)
        arguments.check_batch(self.net, batch)
        grads, run, metrics = self.stepper.gradients(run, batch)
        self.net.raise_faults(metrics["faults"])
        return grads, run, metrics

    def apply_update(
        self, run: Run, grads: ParameterTree, *, rate: Any = None
    ) -> tuple[Run, ParameterTree]:
        """Update the weights, which is the second half of `step`.

        Args:
            run: The training state.
            grads: The mean gradient, shaped like ``run.params``.
            rate: A scalar learning rate that overrides ``lr_policy``.

        Returns:
            The next run, and the values subtracted from its weights.
        """
        check_not_forked()
        arguments.check_run(run)
        arguments.check_gradients(grads, run)
        return self.stepper.update(run, grads, rate)

    def compute_rate(self, run: Run, base_lr: float | None = None) -> jax.Array | None:
        """Compute the learning rate of the next iteration.

        Args:
            run: The training state.
            base_lr: Overrides the ``base_lr`` setting.

        Returns:
            A scalar, or None if a custom optimiser defines its own learning rate.
        """
        check_not_forked()
        arguments.check_run(run)
        return self._compute_next_rate(run.opt, base_lr) if self._has_rate else None

    derive_key = staticmethod(derive_pass_key)

    def solve(
        self,
        run: Run | None = None,
        *,
        iterations: int | None = None,
        batches: feeds.Batches | None = None,
        test_batches: feeds.Batches | Mapping[int, feeds.Batches] | None = None,
        callback: Callback | None = None,
        show: report.Show = "auto",
        signals: Signals | None = None,
        base_lr: float | None = None,
    ) -> Run:
        """Train up to ``max_iter``, with tests and snapshots.

        Args:
            run: The initial state, which stays valid. The default is the result of `init`.
            iterations: Run this number of iterations, without the final test and snapshot.
            batches: Dicts of inputs, one per pass and device; data layers supply missing blobs. A
                list is cycled, and a resumed run continues at the correct index.
            test_batches: The same for the test nets, or a dict of these by test net index.
            callback: Called as ``callback(run, metrics)`` after each iteration. Raising
                `StopIteration` has the effect of an interrupt.
            show: "bar", "log" for Caffe's lines on stderr, or None. "auto" selects the bar in a
                terminal or a notebook, and otherwise the log.
            signals: An entered `Signals`. By default only SIGINT is handled.
            base_lr: Overrides the setting, without recompiling for each value.

        Returns:
            The run after the last completed iteration, also after an interrupt.
        """
        check_not_forked()
        arguments.check_solve_arguments(run, iterations, batches, callback)
        if iterations is None and not self._has_max_iter:
            raise SolverError("pass iterations= to solve, or max_iter= to Solver")
        if test_batches is not None and self.settings.source == given_nets.SOURCE:
            self._get_evaluator(0)  # Raises, instead of ignoring test_batches.
        progress_report = report.create_report(show if self.replicas.is_leader else None)
        with (
            contextlib.nullcontext(signals) if signals else Signals(SIGINT="stop") as signal_handler
        ):
            run = run or self.init()
            first = int(self.replicas.get_local_copy(run.iter))
            loop = Loop(self, run, progress_report, signal_handler, callback, base_lr)
            del run  # The loop has its own copy.
            with self._reserve_outputs(first, iterations):
                return loop.solve(iterations, batches, test_batches)

    def _reserve_outputs(self, first: int, iterations: int | None) -> contextlib.ExitStack:
        """Run the checks that precede the first iteration. The result holds the prefix lock."""
        cfg, net = self.settings, self.net
        last = max(first, cfg.max_iter if iterations is None else first + iterations)
        saves_last = iterations is None and cfg.snapshot_after_train and bool(self.snapshots.prefix)
        # Without a loss, passes can still gather statistics, or run a layer that has side effects.
        has_statistics = any(ref.kind == "state" for ref in net.plan.parameter_refs)
        if last > first and not (net.plan.loss_weights or has_statistics or net.on_host):
            raise SolverError(
                f"{net.definition.source}: there is nothing to train. Add a loss layer to the "
                "TRAIN phase, or set loss_weight on a top"
            )
        with contextlib.ExitStack() as stack:
            with self.replicas.propagate_errors():
                self.files.start(first)
                if self.replicas.is_leader:
                    if cfg.snapshot or saves_last:
                        self.snapshots.check_writable()
                    elif self.snapshots.prefix:
                        self.snapshots.check_format()  # A signal can request a snapshot.
                    stack.enter_context(self.snapshots.reserve(first, last, saves_last))
            return stack.pop_all()

    def test(self, run: Run, index: int = 0, batches: feeds.Batches | None = None) -> Record:
        """Evaluate a test net on the ``test_iter`` batches of the run's next test.

        Args:
            run: The training state.
            index: The index of the test net.
            batches: Dicts of inputs; data layers supply missing blobs. Without ``test_iter``, the
                test reads a whole list.

        Returns:
            The mean loss and the mean outputs.
        """
        check_not_forked()
        arguments.check_run(run)
        run = self.replicas.get_local_copy(run)
        stream = self.open_test_batches(run, index, batches)
        batch_count = get_test_length(self.settings, index, batches)
        return self._evaluate_locally(run, index, itertools.islice(stream, batch_count))[0]

    def get_test_weights(self, run: Run, index: int = 0) -> tuple[ParameterTree, ParameterTree]:
        """Return the blobs of a test net.

        Args:
            run: The training state.
            index: The index in ``test_nets``.

        Returns:
            ``params`` and ``state`` for ``test_nets[index]``.
        """
        check_not_forked()
        arguments.check_run(run)
        return self._get_evaluator(index).get_weights(run.params, run.state)

    def open_test_batches(
        self, run: Run, index: int, user_batches: feeds.Batches | None
    ) -> Iterator[Inputs]:
        """Open the batch stream of a test net.

        Args:
            run: The training state, which determines the seed and the start position.
            index: The index of the test net.
            user_batches: Dicts of inputs, or None to read only the data layers.

        Returns:
            The batches that follow those of the tests before ``run.iter``.
        """
        check_not_forked()
        net, seed = self._get_evaluator(index).net, feeds.derive_data_seed(run.key, 1 + index)
        start = count_test_batches(self.settings, index, int(run.iter))
        return (batch for (batch,) in feeds.generate_batches(net, user_batches, seed, start))

    def evaluate_test_net(
        self,
        run: Run,
        index: int,
        batches: Iterator[Inputs],
        should_continue: Callable[[], bool] = lambda: True,
        batch_count: int | None = None,
    ) -> tuple[Record, Run]:
        """Evaluate a test net on the next ``test_iter`` batches of a stream.

        Every host must call this, since an error on one host is raised on all of them.

        Args:
            run: The training state.
            index: The index of the test net.
            batches: The stream, as returned by `open_test_batches`.
            should_continue: Called for each batch. The test stops when it returns False.
            batch_count: Overrides ``test_iter``.

        Returns:
            The mean loss and outputs, and the run with any blobs that the test modified.
        """
        self.files.record_test_start(int(run.iter))
        batch_count = batch_count or get_test_length(self.settings, index, None)
        batches = itertools.islice(batches, batch_count)
        batches = itertools.takewhile(lambda _: should_continue(), batches)
        with self.replicas.propagate_errors():
            try:
                return self._evaluate_locally(run, index, batches)
            except Exception:
                # The other hosts run collectives for each remaining batch, and wait for this one.
                if self.replicas.spans_hosts:
                    collections.deque(batches, maxlen=0)
                raise

    def _evaluate_locally(
        self, run: Run, index: int, batches: Iterator[Inputs]
    ) -> tuple[Record, Run]:
        key = derive_pass_key(run, 2**31 - 1 - index)  # Training counts its passes from 0.
        loss, outputs, params, state = self._get_evaluator(index).evaluate_batches(
            run.params, run.state, batches, key
        )
        record = Record(int(run.iter), 0.0, loss, None, to_record_outputs(outputs))
        return record, run._replace(params=params, state=state)

    def _get_evaluator(self, index: int) -> TestNetEvaluator:
        if not isinstance(index, Integral):
            raise SolverError(
                f"index must be the index of a test net, not {describe_value(index)}. Pass data "
                "as batches="
            )
        if not 0 <= index < len(self._evaluators):
            hint = "" if self._evaluators else ". Set test_iter, the number of batches in each test"
            raise SolverError(f"{self.settings.source}: there is no test net {index}{hint}")
        return self._evaluators[index]

    def snapshot(self, run: Run, diffs: ParameterTree | None = None) -> Path:
        """Write the weights file and the solver state file.

        Args:
            run: The training state.
            diffs: The weight diffs to store if ``snapshot_diff`` is set. The default is zeros.

        Returns:
            The path of the solver state file.

        Raises:
            SolverError: If a weight, a statistic or a history value is not finite.
        """
        check_not_forked()
        arguments.check_run(run)
        run, diffs = self.replicas.get_local_copy((run, diffs))
        check_finite(run, self.settings.source)
        if self.replicas.is_leader:
            self.snapshots.write(run, diffs)
        return self.root / self.snapshots.get_paths(int(run.iter))[1]

    def restore(self, path: FilePath, dtype: DTypeLike = jnp.float32) -> Run:
        """Load a snapshot written by jcaffe or Caffe.

        Args:
            path: The .solverstate file.
            dtype: The dtype of the weights.

        Returns:
            The stored run.
        """
        check_not_forked()
        check_path(path)
        check_weights_dtype(dtype)
        default_key = self._resolve_key(None)  # A collective, which cannot be inside `together`.

        def make_run(params: ParameterTree, state: ParameterTree, key: jax.Array | None) -> Run:
            key = default_key if key is None else key
            for evaluator in self._evaluators:
                state = state | initialization.init_private_blobs(evaluator, key, dtype)
            return self._make_run(params, state, key)

        with self.replicas.propagate_errors():
            return self.replicas.replicate(self.snapshots.read(Path(path), make_run, dtype))
