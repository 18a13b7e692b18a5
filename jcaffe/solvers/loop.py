"""The host training loop: dispatches steps, runs tests, reports progress and writes snapshots.

Losses and index errors are read some iterations after their dispatch. All of them are checked
before a snapshot, a test, a callback or the return of the run.
"""

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jcaffe.errors import SolverError
from jcaffe.net import Inputs, Net
from jcaffe.schema import SolverParameter
from jcaffe.solvers import feeds, signals
from jcaffe.solvers.debug import MagnitudeReporter
from jcaffe.solvers.dispatch import InFlight
from jcaffe.solvers.grouping import MAX_CAPACITY, Stacker
from jcaffe.solvers.history import History, Record, to_record_outputs
from jcaffe.solvers.loop_inputs import BatchSourceError, GroupReader, open_batches
from jcaffe.solvers.replicas import Replicas
from jcaffe.solvers.report import Report
from jcaffe.solvers.settings import get_test_length
from jcaffe.solvers.snapshots import Snapshots, check_finite
from jcaffe.solvers.stepping import Metrics, Run, Stepper, copy_run
from jcaffe.solvers.transfer import check_shards, join_shards

Callback = Callable[[Run, Metrics], Any]
HISTORY_LENGTH = 1000  # Approximate number of records when `display` is 0.


class SolverInterface(Protocol):
    """The part of `Solver`'s interface that `Loop` uses."""

    settings: SolverParameter
    net: Net
    test_nets: list[Net]
    replicas: Replicas
    stepper: Stepper
    snapshots: Snapshots
    magnitudes: MagnitudeReporter
    history: History

    def open_test_batches(
        self, run: Run, index: int, user_batches: feeds.Batches | None
    ) -> Iterator[Inputs]: ...

    def evaluate_test_net(
        self,
        run: Run,
        index: int,
        batches: Iterator[Inputs],
        should_continue: Callable[[], bool],
        batch_count: int,
    ) -> tuple[Record, Run]: ...


class Dispatch(NamedTuple):
    """The unread metrics of ``step_count`` iterations, with a row for each if ``is_stacked``."""

    first_iteration: int
    step_count: int
    metrics: Metrics
    is_stacked: bool


def _is_due(interval: int, iteration: int) -> bool:
    return interval > 0 and iteration % interval == 0


class Loop:
    """One call of `Solver.solve`."""

    def __init__(
        self,
        solver: SolverInterface,
        run: Run,
        report: Report,
        signal_handler: signals.Signals,
        callback: Callback | None,
        base_lr: float | None,
    ) -> None:
        self.solver, self.cfg, self.replicas = solver, solver.settings, solver.replicas
        self.report, self.signal_handler = report, signal_handler
        self.callback, self.base_lr = callback, base_lr
        self.donate = callback is None  # A callback may retain the runs that it receives.
        self.run = self.replicas.replicate(copy_run(run) if self.donate else run)
        self.t = self.first_iteration = int(self.replicas.get_local_copy(self.run.iter))
        # Hosts must stop at the same iteration, and a host layer must not keep running after a NaN.
        is_adaptive = not (self.replicas.spans_hosts or solver.net.on_host)
        self.in_flight: InFlight[Dispatch] = InFlight(is_adaptive)
        self.losses: collections.deque[float] = collections.deque(maxlen=self.cfg.average_loss)
        self.diffs: Any = None
        self.snapshot_iteration: int | None = None
        self.request = signals.NONE
        self.synchronized_request: Any = signals.NONE
        self.start_time = time.perf_counter()

    def solve(self, iterations: int | None, batches: Any, test_batches: Any) -> Run:
        """Train to ``max_iter`` with Caffe's final test and snapshot, or for ``iterations``."""
        cfg, solver = self.cfg, self.solver
        is_full_run = iterations is None
        last = max(self.t, cfg.max_iter if iterations is None else self.t + iterations)
        saves_last = is_full_run and cfg.snapshot_after_train and bool(solver.snapshots.prefix)
        with self.replicas.propagate_errors():
            self._open_sources(batches, test_batches, last)
        solver.history.rewind(self.t)
        if is_full_run:
            self.report.write_message(f"Solving {solver.net.name}")
        self.report.on_start(solver.net, self.t, last)
        try:
            self._run_iterations(last)
            if saves_last or self.request == signals.TERMINATE:
                self._write_snapshot()
            if is_full_run and self.request < signals.STOP:
                self._finish_training()
        except BatchSourceError as failed:
            self._snapshot_after_failure()
            raise failed.args[0] from failed.args[0].__cause__
        finally:
            self.report.close()
        if self.request >= signals.STOP:
            self.report.write_message("Optimization stopped early.")
        elif is_full_run:
            self.report.write_message("Optimization Done.")
        return self.run

    def _open_sources(self, batches: Any, test_batches: Any, last: int) -> None:
        """Open the batch streams. Data layers' first batches are read now, to fail early."""
        solver, replicas, run = self.solver, self.replicas, self.replicas.get_local_copy(self.run)
        (device,) = run.iter.devices()
        self._open_training_source(batches, feeds.derive_data_seed(run.key), device, last)
        is_indexed = isinstance(test_batches, Mapping) and all(type(k) is int for k in test_batches)
        self.test_sources: dict[int, tuple[Iterator[Inputs], int]] = {}
        for index, net in enumerate(solver.test_nets):
            user_batches = test_batches.get(index) if is_indexed else test_batches
            if user_batches is None and not (self.cfg.test_iter or self.cfg.test_interval):
                continue  # A solver that was given a `Net` has a test net, but need not run it.
            batch_count = get_test_length(self.cfg, index, user_batches)
            stream = solver.open_test_batches(run, index, user_batches)
            stream = feeds.validate_first_batch(net, stream) if user_batches is None else stream
            stream = open_batches(net, stream, replicas, device, user_batches is not None)
            self.test_sources[index] = stream, batch_count

    def _open_training_source(self, user_batches: Any, seed: int, device: Any, last: int) -> None:
        net, replicas, iter_size = self.solver.net, self.replicas, self.cfg.iter_size
        stream = feeds.generate_batches(
            net, user_batches, seed, self.t * iter_size, replicas.local, replicas.count
        )
        shards: Iterator[Any] = map(check_shards, stream)
        if not (is_user_provided := user_batches is not None):
            first_shards = next(shards)
            feeds.check_inputs(net, first_shards[0])
            # With the first batch, this is one more than the steps consume, for the final loss.
            remaining = itertools.islice(shards, (last - self.t) * iter_size)
            shards = itertools.chain([first_shards], remaining)
        self.groups: GroupReader | None = None
        if self.solver.stepper.is_grouped:
            stacker = Stacker(shards, 1 if is_user_provided and self.callback else MAX_CAPACITY)
            self.groups = GroupReader(
                stacker, replicas, device, is_user_provided, self.signal_handler.is_pending
            )
        else:
            joined = (join_shards(replicas, shard_batches) for shard_batches in shards)
            self.batches = open_batches(net, joined, replicas, device, is_user_provided)

    def _run_iterations(self, last: int) -> None:
        cfg = self.cfg
        self._handle_signals()  # A signal during the set-up need not wait for a compilation.
        while self.t < last and self.request < signals.STOP:
            if _is_due(cfg.test_interval, self.t) and (self.t or cfg.test_initialization):
                tested_run = self._run_tests()
                if self.request >= signals.STOP:
                    break
                self.run = tested_run
            metrics = self._dispatch_steps(last)
            if _is_due(cfg.snapshot, self.t):
                self._write_snapshot()
            if self.callback:
                self._check_pending_results()
                try:
                    self.callback(self.run, metrics)
                except StopIteration:
                    self.request = signals.STOP
            self._handle_signals()
        self._check_pending_results()

    def _dispatch_steps(self, last: int) -> Metrics:
        """Dispatch one or more iterations, and return the metrics of the last one."""
        stepper = self.solver.stepper
        if self.groups:
            group = self.groups.peek(self._get_max_step_count(last))
            self.run, metrics, unread = stepper.step_group(
                self.run, group, self.base_lr, self.donate
            )
            step_count = min(group.stop - group.start, len(unread["loss"]))
            self.groups.advance(step_count)
        else:
            batches = self._report_magnitudes() if self.cfg.debug_info else self.batches
            self.run, metrics = stepper.step(self.run, batches, None, self.base_lr, self.donate)
            step_count, unread = 1, {key: metrics[key] for key in ("loss", "rate", "faults")}
            unread["outputs"] = metrics["outputs"] if self._is_recorded(self.t) else {}
        self.diffs = metrics.get("diffs")
        dispatch = Dispatch(self.t, step_count, unread, is_stacked=bool(self.groups))
        self.t += step_count
        self._check_dispatches(self.in_flight.push(dispatch, step_count, unread))
        return metrics

    def _get_max_step_count(self, last: int) -> int:
        """Return the number of iterations until the next test, snapshot, display or callback."""
        cfg, t = self.cfg, self.t
        counts = [1 if self.callback else self.in_flight.step_limit, last - t]
        counts += [n - t % n for n in (cfg.test_interval, cfg.snapshot) if n > 0]
        if cfg.display > 0:  # End on a displayed iteration, so that its timestamp is exact.
            counts.append(-t % cfg.display + 1)
        return min(counts)

    def _is_recorded(self, iteration: int) -> bool:
        return _is_due(self.cfg.display or max(1, self.cfg.max_iter // HISTORY_LENGTH), iteration)

    def _report_magnitudes(self) -> Iterator[Any]:
        """Return the batch stream. At a displayed iteration, first log ``debug_info`` lines."""
        if not _is_due(self.cfg.display, self.t):
            return self.batches
        self._check_pending_results()
        batch = next(self.batches)
        for line in self.solver.magnitudes.format_lines(
            *self.replicas.get_local_copy((self.run, batch))
        ):
            self.report.write_message(line)
        return itertools.chain([batch], self.batches)

    def _finish_training(self) -> None:
        if self.snapshot_iteration != self.t:
            self._check_finite()
        if _is_due(self.cfg.display, self.t):
            self._display_final_loss()
        if self.test_sources and _is_due(self.cfg.test_interval or 1, self.t):
            self._run_tests()  # Discard the result, so that the run equals its snapshot.

    def _display_final_loss(self) -> None:
        try:
            batch = self.groups.peek(1) if self.groups else next(self.batches)
        except BatchSourceError as failed:  # An iterator may have exactly max_iter batches.
            self.report.write_message(f"Skipping the final loss: {failed.args[0]}")
            return
        metrics = self.solver.stepper.compute_metrics(self.run, batch, self.base_lr, self.donate)
        self._check_iteration(self.t, metrics, is_last=True)

    def _handle_signals(self) -> bool:
        """Handle pending signals, and return whether to continue.

        With several processes, a signal is handled one call later, in the same call on all of them.
        """
        request = self.replicas.all_reduce_max(self.signal_handler.pop_request())
        if self.replicas.spans_hosts:
            request, self.synchronized_request = int(self.synchronized_request), request
        if request == signals.SNAPSHOT:
            self._write_snapshot()
        else:
            self.request = max(self.request, request)
        return self.request < signals.STOP

    def _check_pending_results(self) -> None:
        self._check_dispatches(self.in_flight.drain())

    def _check_dispatches(self, dispatches: Iterable[Dispatch]) -> None:
        for first_iteration, step_count, metrics, is_stacked in dispatches:
            if not is_stacked:
                self._check_iteration(first_iteration, metrics)
                continue
            leaves, structure = jax.tree.flatten(metrics)
            rows = zip(*map(np.asarray, leaves), strict=True)
            for iteration, row in enumerate(itertools.islice(rows, step_count), first_iteration):
                self._check_iteration(iteration, jax.tree.unflatten(structure, row))

    def _check_iteration(self, t: int, metrics: Metrics, is_last: bool = False) -> None:
        """Read an iteration's metrics, raise for a bad index or loss, and report them."""
        cfg, net = self.cfg, self.solver.net
        loss = float(np.asarray(metrics["loss"]))
        net.raise_faults(metrics["faults"])
        if not math.isfinite(loss):
            raise self._make_divergence_error(f"{cfg.source}: the loss is {loss} at iteration {t}")
        self.losses.append(loss)
        if not is_last:
            self.report.on_step(loss, metrics["rate"])
        if self._is_recorded(t):
            rate = None if is_last or metrics["rate"] is None else float(metrics["rate"])
            outputs = {} if is_last else to_record_outputs(metrics["outputs"])
            record = Record(
                t, self._get_elapsed_seconds(), float(np.mean(self.losses)), rate, outputs
            )
            self.solver.history.add(record)
            if cfg.display:
                self.report.on_display(net, record, is_last)

    def _check_finite(self) -> None:
        try:
            check_finite(self.replicas.get_local_copy(self.run), self.cfg.source)
        except SolverError as error:
            raise self._make_divergence_error(str(error)) from None

    def _make_divergence_error(self, message: str) -> SolverError:
        hint = "Try a lower base_lr, or clip_gradients, and look for NaN in the data"
        if self.snapshot_iteration is not None:
            state_path = self.solver.snapshots.get_paths(self.snapshot_iteration)[1]
            hint += f". The last valid snapshot is {state_path}"
        return SolverError(f"{message}. {hint}")

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def _run_tests(self) -> Run:
        """Evaluate each test net, and return the run with any blobs that they modified."""
        self._check_pending_results()
        run = self.replicas.get_local_copy(self.run)
        for index, (batches, batch_count) in self.test_sources.items():
            self.report.on_test_start(self.t, index)
            seconds = self._get_elapsed_seconds()
            record, run = self.solver.evaluate_test_net(
                run, index, batches, self._handle_signals, batch_count
            )
            if self.request >= signals.STOP:
                self.report.write_message("Test interrupted.")
                break
            record = record._replace(seconds=seconds)
            self.solver.history.add(record, index)
            net = self.solver.test_nets[index]
            self.report.on_test_end(net, index, record, self.cfg.test_compute_loss)
        params, state = self.replicas.replicate((run.params, run.state))
        return self.run._replace(params=params, state=state)

    def _write_snapshot(self) -> None:
        self._check_pending_results()
        if self.snapshot_iteration == self.t:
            return
        self._check_finite()
        weights, state = self.solver.snapshots.get_paths(self.t)
        with self.replicas.propagate_errors():
            if self.replicas.is_leader:
                self.solver.snapshots.write(*self.replicas.get_local_copy((self.run, self.diffs)))
        self.report.on_snapshot(weights, state)
        self.snapshot_iteration = self.t

    def _snapshot_after_failure(self) -> None:
        """Snapshot the completed iterations, unless the settings disable snapshots."""
        cfg = self.cfg
        self._check_pending_results()
        has_snapshots = self.solver.snapshots.prefix and (cfg.snapshot or cfg.snapshot_after_train)
        if has_snapshots and self.t > self.first_iteration:
            self._write_snapshot()
