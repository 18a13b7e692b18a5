"""Tracks the files that a solver has read, and the output positions of layers that write files."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jax

from jcaffe.errors import SolverError
from jcaffe.formats.files import FilePath
from jcaffe.graph import file_usage
from jcaffe.net import Net
from jcaffe.schema import SolverParameter
from jcaffe.solvers.replicas import Replicas
from jcaffe.solvers.settings import count_test_batches


@dataclasses.dataclass
class RestoredSnapshot:
    """The snapshot that was restored last. ``run_crc32`` covers every array of its run."""

    iteration: int
    weights_path: Path
    state_path: Path
    run_crc32: int


class RunFiles:
    """The inputs that no output may overwrite, and the position of each `Writer`.

    ``nets`` is the training net followed by the test nets.
    """

    def __init__(self, cfg: SolverParameter, nets: Sequence[Net], replicas: Replicas) -> None:
        self._cfg, self._root, self._plans = cfg, nets[0].root, [net.plan for net in nets]
        self._writers = {
            f"{net_index}/{node.name}": (net_index, node.cfg)
            for net_index, net in enumerate(nets)
            for node in file_usage.get_writer_nodes(net.plan)
        }
        if self._writers and replicas.spans_hosts:
            node = next(node for plan in self._plans for node in file_usage.get_writer_nodes(plan))
            raise SolverError(
                f"{node.location}: every host would write {node.cfg.path}. Train on one host, or "
                "remove the layer"
            )
        self._device_count = replicas.count
        self._inputs: set[Path] = set()
        self.restored: RestoredSnapshot | None = None
        self.revision = 0  # Changes whenever `list_inputs` does.
        self._before_restore: dict[str, int] | None = None
        self._before_test: tuple[int, dict[str, int]] | None = None
        self.add_inputs([cfg.source, *(net.plan.source for net in nets)])

    def add_inputs(self, paths: Iterable[FilePath]) -> None:
        """Protect ``paths`` for the lifetime of the solver."""
        added = {Path(path).absolute() for path in paths}
        file_usage.check_writers(self._plans, self._root, added)
        self._inputs |= added
        self.revision += 1

    def list_inputs(self, outputs: Iterable[FilePath]) -> Iterator[FilePath]:
        """Yield the prototxt, weights, snapshot and data paths to compare with ``outputs``."""
        yield from sorted(self._inputs)
        if self.restored:
            yield from (self.restored.weights_path, self.restored.state_path)
        yield from file_usage.list_inputs(self._plans, self._root, outputs)

    def resume(self, restored: RestoredSnapshot, positions: Mapping[str, int]) -> None:
        """Make each writer continue from its position in a snapshot. No file changes yet."""
        file_usage.check_writers(
            self._plans, self._root, [restored.weights_path, restored.state_path]
        )
        self.restored = restored
        self.revision += 1
        current = self._get_current_positions()
        self._before_restore = self._before_restore or current
        for name in self._writers:
            self._seek_writer(name, positions.get(name), restored.iteration)

    def start(self, iteration: int) -> None:
        """Prepare to train from ``iteration``, which need not be the restored run's."""
        before, self._before_restore, self._before_test = self._before_restore, None, None
        if self.restored and iteration < self.restored.iteration:
            self.restored = None
            self.revision += 1
        for name, (_, writer) in self._writers.items():
            if before and not self.restored:
                writer.seek(before[name])
            elif before and self.restored and iteration > self.restored.iteration:
                writer.seek(max(before[name], writer.position))
            if iteration and not writer.position and not self.restored:
                self._seek_writer(name, None, iteration)  # The run comes from another solver.

    def _seek_writer(self, name: str, position: int | None, iteration: int) -> None:
        net_index, writer = self._writers[name]
        if position is not None:
            writer.seek(position)
            return
        pass_count = iteration * self._cfg.iter_size * self._device_count
        if net_index:
            pass_count = count_test_batches(self._cfg, net_index - 1, iteration)
        writer.seek(writer.estimate_position(pass_count), is_estimate=True)

    def record_test_start(self, iteration: int) -> None:
        """Record the positions before the tests at ``iteration``, which a resume repeats."""
        self._before_test = iteration, self.get_positions(iteration)

    def get_positions(self, iteration: int) -> dict[str, int]:
        """Return the writer positions that a snapshot at ``iteration`` stores."""
        if self._before_test and self._before_test[0] == iteration:
            return self._before_test[1]
        return self._get_current_positions()

    def _get_current_positions(self) -> dict[str, int]:
        if self._writers:
            jax.effects_barrier()  # Under `jax.jit`, a writer can run after its step has returned.
        return {name: writer.position for name, (_, writer) in self._writers.items()}
