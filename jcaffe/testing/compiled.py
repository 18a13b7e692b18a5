"""One layer's forward and gradients, compiled once for all of its samples."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.graph import Node, Plan
from jcaffe.passes.layout import convert_to_channels_last
from jcaffe.registry import BoundLayer
from jcaffe.registry.values import is_floating
from jcaffe.testing.compilation import jit_by_size
from jcaffe.testing.samples import Leaf, Sample
from jcaffe.testing.stop_gradient import FrozenForward, compile_frozen_forward

Gradients = dict[Leaf, np.ndarray]


class Outputs(NamedTuple):
    """The tops and the new state of one call."""

    ys: tuple[np.ndarray, ...]
    state: dict[str, Any]

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return each array under its name in a message, such as "top 0"."""
        tops = {f"top {index}": y for index, y in enumerate(self.ys)}
        return tops | {f'state "{name}"': blob for name, blob in self.state.items()}


class CompiledLayer:
    """Runs a `BoundLayer` on samples. Arguments and results are NumPy arrays in Caffe's layout.

    Attributes:
        has_autodiff: Whether `jax.grad` of the forward is an independent reference.
        autodiff_error: The reason why JAX cannot differentiate the forward, if it cannot.
        omitted_indices: The bottoms, after the first, for which backward has returned None.
        returned_indices: The bottoms for which backward has returned an array.
    """

    def __init__(self, call: BoundLayer) -> None:
        self.call, layer = call, call.layer
        self.omitted_indices: set[int] = set()
        self.returned_indices: set[int] = set()
        self.has_autodiff = bool(layer.backward) and not (layer.host or layer.surrogate)
        self.autodiff_error = ""
        self._frozen_forwards: list[FrozenForward | None] = [None] if layer.host else []
        if layer.backward:
            layer = dataclasses.replace(layer, backward=self._record_gradients(layer.backward))
        call = call._replace(layer=layer)

        def compile_function(function: Callable[..., Any], call: BoundLayer) -> Callable[..., Any]:
            function = functools.partial(function, call)
            return function if layer.host else jit_by_size(function, static_argnums=0)

        self._run_layer = compile_function(_run_layer, call)
        self._differentiate = compile_function(self._run_both_backwards, call)
        self._run_channels_last = compile_function(_run_layer, call._replace(channel_axis=-1))

    def _record_gradients(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def run_recorded_backward(*args: Any, **keywords: Any) -> Any:
            grads = backward(*args, **keywords)
            if isinstance(grads, tuple):
                dxs = grads[-1] if isinstance(grads[-1], tuple | list) else grads[-1:]
                self.omitted_indices.update(i for i, dx in enumerate(dxs) if i and dx is None)
                self.returned_indices.update(i for i, dx in enumerate(dxs) if dx is not None)
            return grads

        return run_recorded_backward

    def _run_both_backwards(self, call: BoundLayer, *args: Any) -> Any:
        actual, expected = _run_layer(call, *args)[1], None
        if self.has_autodiff:
            try:
                expected = _run_layer(call, *args, use_custom_backward=False)[1]
            except (ValueError, NotImplementedError) as error:  # Such as a `lax.while_loop`.
                self.has_autodiff, self.autodiff_error = False, str(error).partition(". ")[0]
        return actual, expected

    def get_frozen_forward(self, sample: Sample) -> FrozenForward | None:
        """Return the forward with its ``stop_gradient`` results frozen, or None if it has none."""
        if not self._frozen_forwards:
            self._frozen_forwards.append(compile_frozen_forward(self.call, sample))
        return self._frozen_forwards[0]

    def run_forward(self, sample: Sample) -> Outputs:
        """Run the forward without its custom gradient."""
        return jax.tree.map(np.asarray, self._run_layer((), sample[:4], ())[0])

    def compute_gradients(
        self, sample: Sample, leaves: Sequence[Leaf], dys: Sequence[np.ndarray]
    ) -> tuple[Gradients, Gradients | None]:
        """Return the gradients of ``sum(dy * y)`` as the net computes them, and by autodiff."""
        actual, expected = self._differentiate(tuple(leaves), sample[:4], tuple(dys))
        return _to_gradients(leaves, actual), expected and _to_gradients(leaves, expected)

    def run_channels_last(
        self, sample: Sample, leaves: Sequence[Leaf], dys: Sequence[np.ndarray]
    ) -> tuple[Outputs, Gradients]:
        """Run the forward and the backward with ``channel_axis=-1``, between transposes."""
        outputs, gradients = self._run_channels_last(tuple(leaves), sample[:4], tuple(dys))
        return jax.device_get(outputs), _to_gradients(leaves, gradients)


def _to_gradients(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> Gradients:
    return {leaf: np.asarray(array, float) for leaf, array in zip(leaves, arrays, strict=True)}


def _run_layer(
    call: BoundLayer,
    leaves: tuple[Leaf, ...],
    arguments: Any,
    dys: Any,
    *,
    use_custom_backward: bool = True,
) -> tuple[Outputs, Any]:
    """Return the outputs, and the gradient of each of ``leaves``."""
    if leaves:
        outputs, backward = linearize_layer(call, leaves, arguments, use_custom_backward)
    else:
        outputs, backward = _run_forward(call, Sample(*arguments), False), lambda dys: ()
    shapes, expected = ([y.shape for y in ys] for ys in (outputs.ys, dys))
    if call.channel_axis == -1 and shapes != expected:
        raise ValueError(
            f"the tops, transposed to Caffe's layout, have the shapes {shapes}, not {expected}"
        )
    return outputs, backward(dys)


def _run_forward(call: BoundLayer, sample: Sample, use_custom_backward: bool) -> Outputs:
    def move_channels(arrays: Any, source: int, destination: int) -> tuple[Any, ...]:
        return tuple(
            jnp.moveaxis(x, source, destination) if call.channel_axis == -1 and x.ndim == 4 else x
            for x in arrays
        )

    xs = move_channels(sample.xs, 1, 3)
    ys, state = call(
        sample.params, sample.state, xs, sample.key, use_custom_backward=use_custom_backward
    )
    return Outputs(move_channels(ys, 3, 1), state)


def linearize_layer(
    call: BoundLayer, leaves: Sequence[Leaf], arguments: Any, use_custom_backward: bool
) -> tuple[Outputs, Callable[..., Any]]:
    """Return the outputs, and a function from the tops' cotangents to the gradients of ``leaves``.

    The function is a pytree of the residuals. It ignores the cotangent of an integer top.
    """
    sample = Sample(*arguments)

    def run_forward(*values: Any) -> Any:
        shifted = sample.replace_leaves(dict(zip(leaves, values, strict=True)))
        outputs = _run_forward(call, shifted, use_custom_backward)
        return list(filter(is_floating, outputs.ys)), outputs

    _, backward, outputs = jax.vjp(run_forward, *map(sample.get_leaf, leaves), has_aux=True)
    return outputs, jax.tree_util.Partial(_apply_backward, backward)


def _apply_backward(backward: Callable[..., Any], dys: Sequence[Any]) -> Any:
    return backward(list(filter(is_floating, dys)))


def accepts_channels_last(plan: Plan, node: Node) -> bool:
    """Return whether the layout pass would run ``node`` channels-last after a convolution."""
    layer = dataclasses.replace(node.layer, channels_last=True)
    node = dataclasses.replace(node, call=node.call._replace(layer=layer))
    inputs = {bottom: bottom for bottom in node.bottoms}
    optimised = convert_to_channels_last(
        dataclasses.replace(plan, nodes=(node,), inputs=inputs, outputs=())
    )
    return any(each.call.channel_axis == -1 for each in optimised.nodes)
