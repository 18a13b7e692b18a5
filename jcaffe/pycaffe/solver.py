"""pycaffe's solver classes."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np

import jcaffe.solvers
from jcaffe import formats
from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.errors import emit_warning
from jcaffe.formats.files import FilePath
from jcaffe.net import ForwardResult
from jcaffe.pycaffe import settings
from jcaffe.pycaffe.executor import Executor
from jcaffe.pycaffe.net import Net, require_file
from jcaffe.pycaffe.training import Training
from jcaffe.schema import to_proto
from jcaffe.solvers.evaluation import Scorer
from jcaffe.solvers.history import Record, to_record_outputs
from jcaffe.solvers.report import Log, Report


class SolverParameter:
    """``solver.param``: the file's settings, of which a script may change ``base_lr``."""

    def __init__(self, training: Training) -> None:
        vars(self).update(_training=training, _message=to_proto(training.solver.settings))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._message, name)

    def __setattr__(self, name: str, value: float) -> None:
        if name != "base_lr":
            raise AttributeError(f"only base_lr can be changed in a solver's param, not {name}")
        self._message.base_lr = self._training.base_lr = float(value)


class Solver:
    """Trains `net` with the settings of a solver prototxt.

    Attributes:
        net: The training net.
        test_nets: The test nets, which share the weights of `net`.
        param: The solver's settings.
    """

    _TYPE: ClassVar[str | None] = None

    def __init__(self, path: FilePath, *, optimise: bool = True) -> None:
        settings.initialize_process()
        cfg = formats.read_solver(require_file(path))
        solver_type = self._TYPE or cfg.type
        if cfg.type not in (solver_type, "SGD"):
            emit_warning(
                f"{path}: {solver_type}Solver ignores the type {cfg.type}; use get_solver() instead"
            )
        if cfg.random_seed >= 0:
            settings.set_random_seed(cfg.random_seed)
        self._core = core = jcaffe.solvers.Solver(cfg, type=solver_type, optimise=optimise)
        key = None if cfg.random_seed >= 0 else jax.random.key(settings.generate_seed())
        run = core.init(key, partial=True)  # A script can still fill a test net's own blobs.
        self._training = Training(core, run)
        self.param = SolverParameter(self._training)
        self.net = Net._from_executor(self._training.executor)
        self.test_nets = [
            Net._from_executor(Executor(net, *core.get_test_weights(run, index)))
            for index, net in enumerate(core.test_nets)
        ]
        for net in self.test_nets:
            self.share_weights(net)
        for net in (self.net, *self.test_nets):
            net._on_load = core.files.add_inputs
        self._idle_lock = contextlib.ExitStack()
        weakref.finalize(self, self._idle_lock.close)
        self._is_checked = False
        self._callbacks: list[tuple[Callable[[], Any], Callable[[], Any]]] = []
        self._losses: collections.deque[Any] = collections.deque(maxlen=cfg.average_loss)
        self._log = Log() if settings.is_log_enabled() else Report()
        self._log.on_start(core.net, 0, cfg.max_iter)

    @property
    def iter(self) -> int:
        """The number of completed iterations."""
        return self._training.iter

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return float(self._training.compute_rate())

    def share_weights(self, net: Net) -> None:
        """Make a net share the training net's weights.

        Args:
            net: The net whose weights are replaced.
        """
        net.share_with(self.net)

    def add_callback(
        self, on_start: Callable[[], Any], on_gradients_ready: Callable[[], Any]
    ) -> None:
        """Register callbacks that run in every iteration.

        Args:
            on_start: Called with no arguments before the forward pass.
            on_gradients_ready: Called with no arguments between the backward pass and the update.
        """
        self._callbacks.append((on_start, on_gradients_ready))

    def step(self, iterations: int) -> None:
        """Train, with the tests, log lines and snapshots that the settings schedule.

        Args:
            iterations: The number of iterations to run.
        """
        last_iteration = self.iter + operator.index(iterations)
        with self._reserve_outputs(last_iteration, saves_last=False):
            self._step_until(last_iteration)

    @contextlib.contextmanager
    def _reserve_outputs(self, last_iteration: int, *, saves_last: bool) -> Iterator[None]:
        """Check and lock the snapshots up to iteration ``last_iteration``.

        A script that calls `step` in a loop is one job, so other processes stay locked out between
        the calls, until ``max_iter`` or until the solver is deleted.
        """
        check_not_forked()
        cfg, snapshots = self._core.settings, self._core.snapshots
        if saves_last or (cfg.snapshot and not self._is_checked):
            snapshots.check_writable()
        elif not self._is_checked:
            snapshots.check_format()
        self._is_checked = True
        with snapshots.reserve(self.iter, last_iteration, saves_last):
            self._idle_lock.close()
            yield
            if cfg.snapshot and not 0 < cfg.max_iter <= self.iter:
                self._idle_lock.enter_context(snapshots.lock(other_processes_only=True))

    def _step_until(self, last_iteration: int) -> None:
        cfg = self._core.settings
        self._losses.clear()
        for t in range(self.iter, last_iteration):
            if self._is_due(cfg.test_interval) and (t or cfg.test_initialization):
                self._run_test_nets()
            can_fuse = not (self._callbacks or self.net._hooks)
            loss, rate = (can_fuse and self._training.step()) or self._step_unfused()
            self._losses.append(loss)
            if cfg.display and t % cfg.display == 0 and settings.is_log_enabled():
                outputs = to_record_outputs(
                    {k: self.net.blobs[k].read() for k in self._core.net.outputs}
                )
                self._log_iteration(t, float(rate), outputs)
            if self._is_due(cfg.snapshot):
                self.snapshot()

    def _step_unfused(self) -> tuple[float, Any]:
        net, count, rate = self.net, self._core.settings.iter_size, self._training.compute_rate()
        net.clear_param_diffs()
        for on_start, _ in self._callbacks:
            on_start()
        loss = 0.0
        for _ in range(count):
            loss += net._forward(0, len(net.layers) - 1)
            net._backward(len(net.layers) - 1, 0)
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self.apply_update()
        return loss / count, rate

    def apply_update(self) -> None:
        """Update the weights from the parameters' diffs, and increment `iter`."""
        self._training.apply_update()

    def solve(self, resume_file: FilePath | None = None) -> None:
        """Train until ``max_iter``, then snapshot and test as the settings specify.

        Args:
            resume_file: Path of a .solverstate file to restore first.
        """
        cfg, net = self._core.settings, self.net
        self._log.write_message(f"Solving {self._core.net.name}")
        if resume_file is not None:
            self.restore(resume_file)
        last_iteration = max(self.iter, cfg.max_iter)
        with self._reserve_outputs(last_iteration, saves_last=cfg.snapshot_after_train):
            self._step_until(last_iteration)
            if cfg.snapshot_after_train and not self._is_due(cfg.snapshot):
                self.snapshot()
        if self._is_due(cfg.display):
            self._losses.append(net._forward(0, len(net.layers) - 1))
            self._log_iteration(self.iter, None, {})
        if self._is_due(cfg.test_interval):
            self._run_test_nets()
        self._log.write_message("Optimization Done.")

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _log_iteration(self, t: int, rate: float | None, outputs: dict[str, Any]) -> None:
        record = Record(t, 0.0, float(np.mean(list(map(float, self._losses)))), rate, outputs)
        self._log.on_display(self._core.net, record, is_last=rate is None)

    def _run_test_nets(self) -> None:
        cfg = self._core.settings
        for index, (net, core) in enumerate(zip(self.test_nets, self._core.test_nets, strict=True)):
            self._log.on_test_start(self.iter, index)
            self.share_weights(net)
            results = (_run_test_pass(net) for _ in range(cfg.test_iter[index]))
            loss, outputs, _ = Scorer(core).average_results(results)
            record = Record(self.iter, 0.0, loss, None, to_record_outputs(outputs))
            self._log.on_test_end(core, index, record, cfg.test_compute_loss)

    def snapshot(self) -> None:
        """Write the weights and the solver's state."""
        cfg = self._core.settings
        diffs = self._training.executor.weights.read_diffs() if cfg.snapshot_diff else None
        self._core.snapshot(self._training.run, diffs)
        self._log.on_snapshot(*self._core.snapshots.get_paths(self.iter))

    def restore(self, path: FilePath) -> None:
        """Restore the weights and the solver's state from a snapshot.

        Args:
            path: Path of a .solverstate file.
        """
        run = self._core.restore(require_file(path))
        self._training.resume(run, int(run.iter))
        self._log.on_start(self._core.net, self.iter, self._core.settings.max_iter)


def _run_test_pass(net: Net) -> ForwardResult:
    loss: Any = net._forward(0, len(net.layers) - 1)
    return ForwardResult(
        {name: net.blobs[name].read() for name in net._executor.net.outputs}, {}, loss, {}
    )


class SGDSolver(Solver):
    """A solver that uses the SGD update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "SGD"


class NesterovSolver(SGDSolver):
    """A solver that uses the Nesterov update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "Nesterov"


class AdaGradSolver(SGDSolver):
    """A solver that uses the AdaGrad update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "AdaGrad"


class RMSPropSolver(SGDSolver):
    """A solver that uses the RMSProp update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    """A solver that uses the AdaDelta update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "AdaDelta"


class AdamSolver(SGDSolver):
    """A solver that uses the Adam update rule, whatever ``type`` the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.
    """

    _TYPE = "Adam"


def get_solver(path: FilePath, *, optimise: bool = True) -> Solver:
    """Create a solver of the ``type`` that the prototxt sets.

    Args:
        path: Path of the solver's prototxt.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.

    Returns:
        An instance of the matching solver class, such as `AdamSolver`.
    """
    classes = (SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver)
    solver_type = formats.read_solver(require_file(path)).type
    return next((cls for cls in classes if solver_type == cls._TYPE), Solver)(
        path, optimise=optimise
    )
