"""The uniform calling convention for layers: a tuple of bottoms in, a tuple of tops out."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jcaffe import autodiff
from jcaffe.kernels.cpu.scheduling import materialize_array
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count
from jcaffe.registry import results
from jcaffe.registry.arithmetic import Arithmetic
from jcaffe.registry.contract import Arrays, Blobs, Layer, WindowRule, get_keywords, invoke_hook
from jcaffe.registry.host import HostCall, HostOptions
from jcaffe.registry.trees import nest_blobs
from jcaffe.registry.values import as_array, as_blob, as_host_array, as_host_blob, is_floating


class BoundLayer(NamedTuple):
    """A layer bound to the static settings of one use in a net.

    Its methods take and return flat dicts of blobs, and nest them for the layer's functions.

    Attributes:
        layer: The layer type.
        cfg: Its config block, or the result of its ``def_setup`` function.
        train: Whether the phase is TRAIN.
        num_tops: The number of tops.
        channel_axis: 1 for (N, C, H, W) blobs, or -1 for (N, H, W, C).
        arithmetic: The precision and kernel settings. None keeps the enclosing ones.
        direct_forward: Disallow Winograd convolution in the forward.
        direct_backward: Disallow Winograd convolution in the backward.
        materialize_tops: On a CPU, keep XLA from fusing the tops into their consumers.
        materialize_gradients: The same hint for the gradients of the tops.
        params_structure: The pytree structure of the parameters, or None for a dict of arrays.
        state_structure: The same for the state.
        state_dtypes: The name and dtype of each integer or boolean blob of the state.
        bottom_dtypes: The index and dtype of each bottom that is integer or boolean when the net
            is built, and stays so. Floats that are fed to it are converted.
    """

    layer: Layer
    cfg: Any
    train: bool = False
    num_tops: int = 1
    channel_axis: int = 1
    arithmetic: Arithmetic | None = None
    direct_forward: bool = False  # This and the next are set by `jcaffe.passes.direct_convolution`.
    direct_backward: bool = False
    materialize_tops: bool = False
    materialize_gradients: bool = False
    params_structure: PyTreeDef | None = None
    state_structure: PyTreeDef | None = None
    state_dtypes: tuple[tuple[str, np.dtype], ...] = ()
    bottom_dtypes: tuple[tuple[int, np.dtype], ...] = ()

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that are offered to each of the layer's functions."""
        return {
            "train": self.train,
            "num_tops": self.num_tops,
            "channel_axis": self.channel_axis,
            "direct_forward": self.direct_forward,
            "direct_backward": self.direct_backward,
        }

    @property
    def signature(self) -> "BoundLayer":
        """A cache key: equal for equivalent calls, and hashable even if ``cfg`` is not."""
        try:
            hash(self.cfg)
        except TypeError:
            return self._replace(cfg=id(self.cfg))
        return self

    def nest_params(self, params: Blobs) -> Any:
        """Convert flat parameters to the pytree that the layer's functions take.

        Args:
            params: Arrays by leaf path.

        Returns:
            The pytree.
        """
        return nest_blobs(self.params_structure, params)

    def nest_state(self, state: Blobs) -> Any:
        """Convert flat state to the pytree that the layer's functions take.

        Args:
            state: Arrays by leaf path.

        Returns:
            The pytree, whose integer and boolean leaves have the dtypes from ``init``.
        """
        if self.state_dtypes:
            state = state | {name: state[name].astype(dtype) for name, dtype in self.state_dtypes}
        return nest_blobs(self.state_structure, state)

    def keeps_dtype(self, index: int, xs: tuple[Any, ...]) -> bool:
        """Test whether an integer or boolean bottom reaches the layer without becoming float32.

        Args:
            index: The index of the bottom.
            xs: The bottoms, as arrays or `jax.ShapeDtypeStruct`.

        Returns:
            True for a label. Built-in layers compute with their labels, such as regions or
            targets, so for them it is True only for the bottom that ``def_indices`` declares.
        """
        layer = self.layer
        if layer.accepts_integers is True or index in dict(self.bottom_dtypes):
            return True
        is_label = layer.is_label(0, 1) if layer.pairwise else layer.is_label(index, len(xs))
        if not (is_label and layer.is_builtin):
            return is_label
        rule = layer.indices and invoke_hook(
            layer.indices, self.cfg, layer.pack_bottoms(xs), **self.keywords
        )
        return rule is not None and rule.bottom == index

    def convert_bottoms(self, xs: Arrays) -> Arrays:
        """Convert bottoms between integers and floats, as the layer requires.

        Args:
            xs: One array for each bottom.

        Returns:
            Arrays of the same shapes.
        """
        dtypes = dict(self.bottom_dtypes)

        def convert_bottom(index: int, x: jax.Array) -> jax.Array:
            if is_floating(x):
                return x.astype(dtypes[index]) if index in dtypes else x
            return x if self.keeps_dtype(index, xs) else x.astype(np.float32)

        return tuple(itertools.starmap(convert_bottom, enumerate(xs)))

    def has_float_tops(self, params: Blobs, xs: Arrays, ys: Any) -> bool:
        """Test whether integer and boolean tops are converted to float32.

        Args:
            params: The layer's parameters.
            xs: The bottoms.
            ys: The forward's results.

        Returns:
            True for a built-in layer, as in Caffe. Also True if the layer has a backward that no
            gradient could otherwise reach, as in a straight-through estimator of ``x > 0``.
        """
        layer = self.layer
        if layer.is_builtin and not layer.accepts_integers:
            return True
        if not (layer.backward and layer.differentiable):
            return False
        values = [x for i, x in enumerate(xs) if not layer.is_label(i, len(xs))]
        has_float_top = any(jnp.issubdtype(jnp.result_type(y), jnp.floating) for y in ys)
        return not has_float_top and any(map(is_floating, (*params.values(), *values)))

    def find_mixed_axes(self, xs: tuple[Any, ...]) -> frozenset[int] | None:
        """Evaluate the layer's ``def_mixed_axes`` function.

        An ``elementwise`` layer mixes no axis if nothing in it can depend on the position.

        Args:
            xs: The bottoms, as arrays or `jax.ShapeDtypeStruct`.

        Returns:
            The non-negative axes along which bottom 0 cannot be split, or None if unknown.
        """
        layer = self.layer
        if layer.host or not xs:
            return None
        if layer.mixed_axes is None:
            has_blobs = layer.init is not None
            may_use_position = has_blobs or get_keywords(layer.forward) & {"key", "channel_axis"}
            is_uniform = not may_use_position and len({x.shape for x in xs}) == 1
            return frozenset() if layer.elementwise and is_uniform else None
        options = self.keywords | {"channel_axis": 1}
        axes = invoke_hook(layer.mixed_axes, self.cfg, layer.pack_bottoms(xs), **options)
        if axes is None:
            return None
        return frozenset(axis + xs[0].ndim if axis < 0 else axis for axis in axes)

    def find_window(self, size: tuple[int, ...]) -> WindowRule | None:
        """Evaluate the layer's ``def_window`` function.

        Args:
            size: The spatial size of a bottom of shape ``(N, C, *size)``.

        Returns:
            The window rule, or None if the layer declares none.
        """
        window = self.layer.window
        return invoke_hook(window, self.cfg, size, **self.keywords) if window else None

    def __call__(
        self,
        params: Blobs,
        state: Blobs,
        xs: Arrays,
        key: Any,
        *,
        use_custom_backward: bool = True,
        row_mask: jax.Array | None = None,
        host_options: HostOptions | None = None,
    ) -> tuple[Arrays, Blobs]:
        """Run the layer, with its backward attached for `jax.grad`.

        Args:
            params: The layer's parameters, by blob name.
            state: The layer's state, by blob name.
            xs: One array for each bottom.
            key: A PRNG key, or None for a deterministic layer.
            use_custom_backward: False leaves the gradient to autodiff, unless it is a surrogate.
            row_mask: (N,), False for padded rows. It is passed to the functions that name it.
            host_options: Callback options for a host layer.

        Returns:
            One array for each top, and the new state.
        """
        layer, xs = self.layer, self.convert_bottoms(xs)
        if layer.pairwise and len(xs) > 1:
            tops = []
            options: Any = {"row_mask": row_mask, "host_options": host_options}
            for i, x in enumerate(xs):
                dtypes = tuple((0, dtype) for index, dtype in self.bottom_dtypes if index == i)
                single_call = self._replace(num_tops=1, bottom_dtypes=dtypes)
                pair_key = None if key is None else jax.random.fold_in(key, i)
                (y,), state = single_call(
                    params,
                    state,
                    (x,),
                    pair_key,
                    use_custom_backward=use_custom_backward,
                    **options,
                )
                tops.append(y)
            return tuple(tops), state

        if self._uses_numpy(xs):
            return self.forward((params, xs), (state, key))[:2]
        state = jax.lax.stop_gradient(state)
        xs = tuple(
            jax.lax.stop_gradient(x) if layer.is_label(i, len(xs)) else x for i, x in enumerate(xs)
        )
        if not (layer.differentiable and self.num_tops):
            params, xs = jax.lax.stop_gradient((params, xs))
        inputs = params, xs
        if layer.host:
            return HostCall(self, host_options or HostOptions())(inputs, (state, key))
        context = (state, key) if row_mask is None else (state, key, row_mask)
        if (use_custom_backward or layer.surrogate) and layer.backward and layer.differentiable:
            attached = autodiff.attach_backward(
                self.forward, self.backward, residuals=layer.residuals
            )
            return attached(inputs, context)
        ys, state, _ = self.forward(inputs, context)
        return ys, jax.lax.stop_gradient(state)

    def forward(
        self, inputs: Any, context: Any, **extra_keywords: Any
    ) -> tuple[Arrays, Blobs, Any]:
        """Run the forward function alone, without the custom backward.

        A host layer's results are NumPy arrays, since a callback must not dispatch to a device.

        Args:
            inputs: ``(params, xs)``.
            context: ``(state, key)`` or ``(state, key, row_mask)``.
            **extra_keywords: Further keyword arguments, passed if the function names them.

        Returns:
            The tops, the new state, and the residuals or None.

        Raises:
            NetError: If the result does not match the declared tops or the state.
        """
        layer, (params, xs), state = self.layer, inputs, context[0]
        xs = self.convert_bottoms(xs)
        result = self._invoke("forward", params, context, layer.pack_bottoms(xs), **extra_keywords)
        parts = results.unpack_forward_result(layer, result)
        ys = results.unpack_tops(layer, parts["y"], self.num_tops)
        if "state" in parts:
            state = results.flatten_state(layer, parts["state"], state, dict(self.state_dtypes))
        is_on_host = self._uses_numpy(xs) or layer.host
        convert: Any = as_host_array if is_on_host else as_array
        if self.has_float_tops(params, xs, ys):
            convert = as_host_blob if is_on_host else as_blob
        ys = tuple(map(convert, ys))
        ys = _materialize_arrays(ys) if self.materialize_tops else ys
        return ys, state, parts.get("residuals")

    def backward(
        self,
        inputs: Any,
        context: Any,
        ys: Arrays,
        residuals: Any,
        dys: Arrays,
        **extra_keywords: Any,
    ) -> tuple[Blobs, Arrays]:
        """Run the custom backward and validate its result.

        Args:
            inputs: ``(params, xs)``.
            context: ``(state, key)`` or ``(state, key, row_mask)``.
            ys: The tops that `forward` returned.
            residuals: The residuals that `forward` returned.
            dys: The gradients of the tops, in the shapes of ``ys``. Those of integer and boolean
                tops are replaced by float32 zeros.
            **extra_keywords: Further keyword arguments, passed if the function names them.

        Returns:
            ``(dparams, dxs)`` in the shapes and dtypes of ``inputs``, with zeros for None.

        Raises:
            NetError: If a gradient is missing or has the wrong shape.
        """
        layer, (params, xs) = self.layer, inputs
        xp: Any = np if layer.host else jnp
        dys = tuple(
            dy if is_floating(y) else xp.zeros(y.shape, np.float32)
            for y, dy in zip(ys, dys, strict=True)
        )
        dys = _materialize_arrays(dys) if self.materialize_gradients else dys
        y, dy = (ys[0], dys[0]) if layer.tops == 1 else (ys, dys)
        x = layer.pack_bottoms(self.convert_bottoms(xs))
        grads = self._invoke(
            "backward", params, context, x, y, dy, residuals=residuals, **extra_keywords
        )
        return results.unpack_gradients(layer, grads, params, xs)

    def _uses_numpy(self, xs: Arrays) -> bool:
        layer = self.layer
        is_allowed = layer.accepts_numpy and not layer.differentiable
        return is_allowed and all(isinstance(x, np.ndarray) for x in xs)

    def _invoke(self, hook: str, params: Blobs, context: Any, *args: Any, **offered: Any) -> Any:
        offered |= dict(zip(("state", "key", "row_mask"), context, strict=False))
        offered["state"] = self.nest_state(offered["state"])
        function, tree = getattr(self.layer, hook), self.nest_params(params)
        with (
            self.arithmetic.apply() if self.arithmetic else contextlib.nullcontext(),
            results.explain_lookup_errors(self.layer, hook, params),
        ):
            return invoke_hook(function, self.cfg, tree, *args, **self.keywords | offered)


def _materialize_arrays(arrays: Arrays) -> Arrays:
    return tuple(
        dispatch_by_platform(
            estimate_element_count(*x.shape) * 8, materialize_array, lambda x: x, x
        )
        for x in arrays
    )


def open_batches(
    call: BoundLayer, *, start: int = 0, shard: tuple[int, int] = (0, 1), **offered: Any
) -> Iterator[tuple[np.ndarray, ...]] | None:
    """Open the batch iterator of a data layer.

    The layer's function may name ``tops`` (their names), ``train``, ``root``, ``seed``, ``start``
    and ``shard``. The last two are applied here for a function that does not name them.

    Args:
        call: The data layer.
        start: The number of batches to skip.
        shard: ``(index, count)``, which selects every count-th batch from ``index`` on.
        **offered: Further keyword arguments, passed if the function names them.

    Returns:
        An iterator of tuples with one array for each top, or None if the caller feeds the layer.
    """
    function, (index, count) = call.layer.forward, shard
    accepted_keywords = get_keywords(function)
    if "shard" in accepted_keywords or count == 1:
        skip, step = (0 if "start" in accepted_keywords else start), 1
    else:
        start, skip, step = 0, start * count + index, count
    stream = invoke_hook(function, call.cfg, start=start, shard=shard, **call.keywords, **offered)
    if stream is None:
        return None

    def as_tops(batch: Any) -> tuple[np.ndarray, ...]:
        arrays = batch if isinstance(batch, tuple | list) else (batch,)
        if len(arrays) < call.num_tops:
            raise ValueError(f"a batch holds {len(arrays)} arrays, but has {call.num_tops} tops")
        return tuple(np.asarray(array) for array in arrays[: call.num_tops])

    return map(as_tops, itertools.islice(stream, skip, None, step))
