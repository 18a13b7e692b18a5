"""One iteration, as pure functions: ``iter_size`` passes through the net, then an update."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jcaffe._utils.cached_jit import CachedJit
from jcaffe.backends import get_backend
from jcaffe.errors import SolverError
from jcaffe.graph import ParameterTree
from jcaffe.layers.dropout import as_threefry_key
from jcaffe.net import Inputs, Net
from jcaffe.runtime import parameter_writes
from jcaffe.runtime.dynamic_shapes.row_padding import requires_eager
from jcaffe.schema import SolverParameter
from jcaffe.solvers.grouping import Group, run_group, should_group_steps
from jcaffe.solvers.optimizer import compute_next_rate
from jcaffe.solvers.replicas import Replicas

Metrics = dict[str, Any]
StepBatches = Inputs | Iterable[Inputs]


class Run(NamedTuple):
    """The training state, as a pytree.

    Args:
        params: The learnable blobs, by layer name and blob name.
        state: Statistics, recurrent carries, and the blobs that only a test net has.
        opt: The optimiser state.
        key: A constant random key. With ``iter``, it determines all random numbers and the data
            order.
        iter: The number of completed iterations, as an int32 scalar.
    """

    params: ParameterTree
    state: ParameterTree
    opt: Any
    key: jax.Array
    iter: jax.Array


def derive_pass_key(run: Run, index: Any = 0) -> jax.Array:
    """Derive the random key of one pass of the next iteration.

    Args:
        run: The training state.
        index: The index of the pass.

    Returns:
        A typed random key.
    """
    return jax.random.fold_in(jax.random.fold_in(as_threefry_key(run.key), run.iter), index)


@jax.jit
def copy_run(run: Run) -> Run:
    """Return a copy of ``run`` in new buffers, which a step can donate."""
    return jax.tree.map(jnp.copy, run)


class Stepper:
    """The compiled parts of an iteration.

    With one pass they are one program. With several, or with a host layer, the passes and the
    update are compiled separately, so that passes may have different shapes. If ``is_grouped``,
    `Solver.solve` calls `step_group` instead of `step`.
    """

    def __init__(
        self,
        cfg: SolverParameter,
        net: Net,
        optimizer: optax.GradientTransformationExtraArgs,
        replicas: Replicas,
        *,
        has_rate: bool,
        keep_diffs: bool,
    ) -> None:
        self.cfg, self.net, self.optimizer = cfg, net, optimizer
        self.has_rate, self.keep_diffs = has_rate, keep_diffs
        self._mesh = replicas.mesh
        is_eager = requires_eager(net.plan)
        self.is_fused = cfg.iter_size == 1 and not is_eager
        one_pass = replicas.wrap_data_parallel(self._run_forward_backward)
        self.backend = get_backend(net.optimise)
        compile: Any = jax.jit if replicas.mesh else self.backend.get_step_jit(net.plan)
        self._run_pass = one_pass if is_eager and replicas.count == 1 else compile(one_pass)
        self._accumulate = jax.jit(_accumulate_pass, donate_argnums=0)
        self._divide_by_iter_size = jax.jit(
            lambda tree: jax.tree.map(lambda x: x / cfg.iter_size, tree)
        )
        finish, compile = (
            (self._run_fused_step, compile) if self.is_fused else (self._finish_step, CachedJit)
        )
        self._step_programs = {False: compile(finish), True: compile(finish, donate_argnums=(0,))}
        self.update = CachedJit(self._apply_update)
        # Hosts exchange errors and signals at each iteration, and debug_info reads single batches.
        needs_single_steps = replicas.spans_hosts or cfg.debug_info
        self.is_grouped = (
            self.is_fused and not needs_single_steps and should_group_steps(net.plan, self.backend)
        )
        loop = functools.partial(run_group, CachedJit(self._run_fused_step))
        self._group_loops = {False: CachedJit(loop), True: CachedJit(loop, donate_argnums=0)}

    def get_traced_content(self) -> Any:
        """Return everything that the traced methods read. A mesh has no digest."""
        options = self.has_rate, self.keep_diffs, self.backend, self._mesh
        return self.cfg, self.net, self.optimizer, options

    def step(
        self,
        run: Run,
        batch: StepBatches,
        rate: Any = None,
        base_lr: Any = None,
        donate: bool = False,
    ) -> tuple[Run, Metrics]:
        """Run one iteration. With ``donate``, the new run reuses the buffers of ``run``."""
        if self.is_fused:
            (pass_batch,) = self._iterate_passes(batch)
            return self._step_programs[donate](run, pass_batch, rate, base_lr)
        grads, run, metrics = self._accumulate_gradients(run, batch)
        return self._step_programs[donate](run, (grads, metrics), rate, base_lr)

    def step_group(
        self, run: Run, group: Group, base_lr: Any, donate: bool
    ) -> tuple[Run, Metrics, Metrics]:
        """Run one iteration per batch of ``group``, in one dispatch. See `run_group`."""
        return self._group_loops[donate](run, group, None, base_lr)

    def gradients(self, run: Run, batch: StepBatches) -> tuple[ParameterTree, Run, Metrics]:
        """Return the mean gradient, the run with its new ``state``, and the metrics."""
        grads, run, metrics = self._accumulate_gradients(run, batch)
        if self.cfg.iter_size > 1:
            grads, metrics["loss"] = self._divide_by_iter_size((grads, metrics["loss"]))
        return grads, run, metrics

    def compute_metrics(
        self, run: Run, batch: Inputs | Group, base_lr: Any, donate: bool
    ) -> Metrics:
        """Return the metrics of one pass, reusing a program that training has compiled."""
        run = copy_run(run) if donate and self.is_fused else run
        if isinstance(batch, Group):
            return self.step_group(run, batch, base_lr, donate)[1]
        if self.is_fused:
            return self.step(run, batch, None, base_lr, donate)[1]
        return self._run_pass(run, batch, 0)[2]

    def _iterate_passes(self, batch: StepBatches) -> Iterator[Inputs]:
        count = self.cfg.iter_size
        if isinstance(batch, Mapping):
            batch = [batch] if count == 1 else _split_batch(batch, count)
        if hasattr(batch, "shape") or (isinstance(batch, list | tuple) and len(batch) != count):
            raise SolverError(
                f"a batch is a dict with the keys {list(self.net.inputs)}, or a list of "
                f"iter_size ({count}) such dicts"
            )
        batch_count = 0
        for pass_batch in itertools.islice(batch, count):
            batch_count += 1
            yield dict(pass_batch)  # type: ignore[arg-type]
        if batch_count < count:
            raise SolverError(f"the batches ended after {batch_count} of the {count} passes")

    def _run_forward_backward(
        self, run: Run, batch: Inputs, index: Any
    ) -> tuple[ParameterTree, ParameterTree, Metrics]:
        def run_net(params: ParameterTree, state: ParameterTree) -> Any:
            return self.net.run(params, state, batch, key=derive_pass_key(run, index), loss=True)

        grads, result = parameter_writes.compute_gradients(
            self.net.plan, run_net, run.params, run.state
        )
        metrics = {"loss": result.loss, "outputs": result.outputs, "faults": result.faults}
        return grads, result.state, metrics

    def _accumulate_gradients(
        self, run: Run, batch: StepBatches
    ) -> tuple[ParameterTree, Run, Metrics]:
        total, passes = None, self._iterate_passes(batch)
        # A source that fails must not leave a host layer's side effects from part of an iteration.
        for index, pass_batch in enumerate(list(passes) if self.net.on_host else passes):
            state = parameter_writes.track_writes(self.net.plan, run.params, run.state)
            grads, state, metrics = self._run_pass(run._replace(state=state), pass_batch, index)
            params, state = parameter_writes.commit_writes(run.params, state)
            run = run._replace(params=params, state=state)
            part = grads, metrics["loss"], metrics["faults"]
            total = part if total is None else self._accumulate(total[0], total[1:], part)
        assert total
        return total[0], run, metrics | {"loss": total[1], "faults": total[2]}

    def _run_fused_step(
        self, run: Run, batch: Inputs, rate: Any, base_lr: Any
    ) -> tuple[Run, Metrics]:
        grads, state, metrics = self._run_pass(run, batch, 0)

        def value_fn(params: ParameterTree) -> jax.Array:  # For line search optimisers.
            return self._run_pass(run._replace(params=params), batch, 0)[2]["loss"]

        stepped = run._replace(state=state)
        return self._finish_step(stepped, (grads, metrics), rate, base_lr, value_fn=value_fn)

    def _finish_step(
        self, run: Run, sums: tuple[ParameterTree, Metrics], rate: Any, base_lr: Any, **extra: Any
    ) -> tuple[Run, Metrics]:
        grads, metrics = sums
        grads = self.backend.order_updates(self.net.plan, grads)
        grads, loss = self._divide_by_iter_size((grads, metrics["loss"]))
        if base_lr is not None:
            rate = compute_next_rate(self.cfg, run.opt, base_lr)
        reported_rate = (
            compute_next_rate(self.cfg, run.opt) if rate is None and self.has_rate else rate
        )
        run, diffs = self._apply_update(run, grads, rate, value=loss, grad=grads, **extra)
        metrics = metrics | {"loss": loss, "rate": reported_rate}
        return run, metrics | {"diffs": diffs} if self.keep_diffs else metrics

    def _apply_update(
        self, run: Run, grads: ParameterTree, rate: Any, **extra: Any
    ) -> tuple[Run, ParameterTree]:
        updates, opt = self.optimizer.update(grads, run.opt, run.params, rate=rate, **extra)
        params: Any = optax.apply_updates(run.params, updates)
        diffs = jax.tree.map(jnp.negative, updates)
        return run._replace(params=params, opt=opt, iter=run.iter + 1), diffs


def _accumulate_pass(
    grads: ParameterTree, totals: tuple[Any, Any], part: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Add a pass's gradients and loss to the sums, and keep each layer's first index error."""
    loss, faults = totals
    first = jax.tree.map(lambda old, new: jnp.where(old[0] > 0, old, new), faults, part[2])
    return jax.tree.map(jnp.add, grads, part[0]), loss + part[1], first


def _split_batch(batch: Mapping[str, Any], count: int) -> list[Inputs]:
    for name, value in batch.items():
        if not np.ndim(value) or len(value) % count:
            raise SolverError(
                f'iter_size is {count}, but "{name}", of shape {np.shape(value)}, cannot be split '
                f"evenly along axis 0. Pass a list of {count} batches"
            )
    rows = {name: len(value) // count for name, value in batch.items()}
    return [{k: batch[k][i * n : (i + 1) * n] for k, n in rows.items()} for i in range(count)]
