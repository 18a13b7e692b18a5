"""Data parallelism as in Caffe: each device runs the whole net on a batch of its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jcaffe.errors import DataError, SolverError
from jcaffe.graph import ParameterTree, Plan
from jcaffe.registry import flatten_blobs
from jcaffe.registry.values import is_floating
from jcaffe.runtime.executor import merge_state

AXIS = "replica"


def _get_stacked_key(layer: str) -> str:
    """Return the key in ``state`` of a recurrent layer's carries, stacked over devices."""
    return f"{layer} (each device)"


def _combine_state(old: jax.Array, new: jax.Array) -> jax.Array:
    """Return the mean of ``new`` over the devices, or the first device's if it is not a float."""
    if not is_floating(new):
        return jax.lax.all_gather(new, AXIS)[0]
    # Averaging the differences keeps values that no device changed bit-identical.
    return old + jax.lax.pmean(new - old, AXIS)


class Replicas:
    """The devices of a data-parallel run. Without a mesh, JAX's default device."""

    def __init__(self, mesh: Mesh | Sequence[Any] | None, plan: Plan | None = None) -> None:
        devices = np.ravel(mesh.devices if isinstance(mesh, Mesh) else np.array(mesh or []))
        self.count = max(len(devices), 1)
        self.mesh = Mesh(devices, (AXIS,)) if len(devices) else None
        local_indices = [i for i, d in enumerate(devices) if d.process_index == jax.process_index()]
        self.local = local_indices if len(devices) else [0]
        self.spans_hosts = len(self.local) < self.count
        self.is_leader = 0 in self.local  # The process that writes logs and snapshots.
        refs = plan.parameter_refs if plan else ()
        self._carries = [ref.owner for ref in refs if ref.kind == "carry"]
        self._jitted_max = jax.jit(jnp.max, out_shardings=self._make_sharding())

    def _make_sharding(self, *axes: str) -> Any:
        return NamedSharding(self.mesh, PartitionSpec(*axes)) if self.mesh else None

    def replicate(self, tree: Any) -> Any:
        """Put a tree on every device."""
        sharding = self._make_sharding()
        if not self.spans_hosts:
            return jax.device_put(tree, sharding)

        def replicate_array(x: Any) -> jax.Array:  # Every process holds the same values already.
            if getattr(x, "sharding", None) == sharding:
                return x
            return jax.make_array_from_callback(np.shape(x), sharding, lambda _: x)

        return jax.tree.map(replicate_array, tree)

    def get_local_copy(self, tree: Any) -> Any:
        """Return the copy of a replicated tree on this process's first device."""
        if self.count == 1:
            return tree
        return jax.tree.map(
            lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree
        )

    def add_device_carries(self, state: ParameterTree) -> ParameterTree:
        """Add per-device carries to ``state``, since each device reads different sequences."""
        state = dict(state)
        for layer, name in self._carries if self.count > 1 else ():
            carries = jnp.stack([flatten_blobs(state[layer])[name]] * self.count)
            state[_get_stacked_key(layer)] = {
                **state.get(_get_stacked_key(layer), {}),
                name: carries,
            }
        return state

    def all_reduce_max(self, value: int) -> Any:
        """Return the maximum of ``value`` over all processes, without blocking."""
        if not self.spans_hosts:
            return value
        values = np.full(len(self.local), value, np.int32)
        return self._jitted_max(
            jax.make_array_from_process_local_data(self._make_sharding(AXIS), values)
        )

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise in every process if the block raises in one, to prevent a deadlock."""
        try:
            yield
        except Exception:
            jax.block_until_ready(self.all_reduce_max(1))
            raise
        if self.all_reduce_max(0):
            raise SolverError("another process has failed; see its error message")

    def wrap_data_parallel(self, one_pass: Callable[..., Any]) -> Callable[..., Any]:
        """Average ``one_pass(run, batch, index) -> (grads, state, metrics)`` over the devices."""
        if self.count == 1:
            return one_pass

        def run_on_device(run: Any, batch: Any, index: Any) -> Any:
            device_index, state = jax.lax.axis_index(AXIS), run.state
            for layer, name in self._carries:
                state = merge_state(
                    state, {layer: {name: state[_get_stacked_key(layer)][name][device_index]}}
                )
            grads, new_state, metrics = one_pass(
                run._replace(state=state), batch, index * self.count + device_index
            )

            faults = jax.lax.all_gather(metrics.pop("faults"), AXIS)
            grads, metrics = jax.lax.pmean((grads, metrics), AXIS)
            metrics["faults"] = {name: rows[rows[:, 0].argmax()] for name, rows in faults.items()}
            mean = jax.tree.map(_combine_state, run.state, new_state)
            for layer, name in self._carries:
                carries = jax.lax.all_gather(flatten_blobs(new_state[layer])[name], AXIS)
                mean = merge_state(
                    mean, {layer: {name: carries[0]}, _get_stacked_key(layer): {name: carries}}
                )
            return grads, mean, metrics

        def run_on_all_devices(run: Any, batch: Any, index: Any) -> Any:
            batch_specs = {}
            for name, value in batch.items():
                if np.ndim(value) and len(value) % self.count:
                    raise DataError(
                        f'"{name}" has {len(value)} rows, which is not divisible by the device '
                        f"count {self.count}"
                    )
                batch_specs[name] = PartitionSpec(AXIS) if np.ndim(value) else PartitionSpec()
            replicated = PartitionSpec()
            return jax.shard_map(
                run_on_device,
                mesh=self.mesh,
                in_specs=(replicated, batch_specs, replicated),
                out_specs=replicated,
                check_vma=False,
            )(run, batch, index)

        return run_on_all_devices
