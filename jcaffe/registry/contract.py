"""The layer contract: a forward function with its declarations and optional hooks."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp

from jcaffe.kernels.window import Window
from jcaffe.schema import LayerParameter

Arrays = tuple[jax.Array, ...]
Blobs = dict[str, jax.Array]
Count = int | tuple[int, int | None]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(eq=False, kw_only=True)
class Layer:
    """A layer type. Calling it calls its forward, ``(cfg, params, x) -> y``.

    ``x`` and ``y`` are arrays where exactly one bottom or top is declared, otherwise tuples.
    Each of its functions receives these keywords if it names them: ``key``, ``train``, ``state``,
    ``num_tops``, ``channel_axis``. A forward that takes ``state`` returns ``(y, state)``.
    ``row_mask``, (N,), is passed only where the bottoms are padded, and is False for the padding.

    Attributes:
        type: The type name that a prototxt uses.
        forward: The forward function.
        config: The block that becomes ``cfg``, or a tuple of blocks for a tuple ``cfg``.
        bottoms, tops: A count, or ``(min, max)`` with None for no maximum.
        pairwise: Map a one-to-one function over several bottoms of one shape.
        params, state: Blob names in file order. Gradients train ``params`` only. A name may be a
            pattern, such as ``stats/*``, for blobs that only ``init`` can list. Each may hold a
            pytree. Parameters are floating-point, and state may also be integer or boolean.
        carry: Additional ``state``, which is never saved with the weights.
        order: The file order, where it is not ``params`` then ``state``.
        labels: Indices of the bottoms that take no gradient and keep their dtype. Any other
            integer or boolean bottom is converted to float32.
        accepts_integers: Every integer or boolean bottom keeps its dtype, as a label does. With
            "declared", only those that have such a dtype in the plan, so not a net's inputs.
        differentiable: If False, no bottom or parameter receives a gradient.
        loss: The first top has a ``loss_weight`` of 1 by default.
        residuals: The forward returns an extra value, which backward receives as ``residuals``.
        elementwise: Each output depends only on the inputs at its own position.
        preserves_positions: Each output pixel lies on the input pixel of the same index, although
            it may depend on others, as in a normalization.
        reshapes: The top holds the values of the bottom in the same row-major order.
        pools_regions: Row ``i`` of each top depends only on bottom 0 and on row ``i`` of bottom 1.
        ignores_ties: The layer is not ``differentiable``, but needs no exact ties in its bottoms,
            so the convolutions before it may use Winograd's algorithm.
        channels_last: Request 4-D blobs as (N, H, W, C). Any forward that names
            ``channel_axis`` (1 or -1) may receive that layout, to avoid a transpose.
        host: Forward and backward run uncompiled, on NumPy arrays; in a trace, as callbacks. They
            may name ``write_params``, a function that takes a dict of new parameter values, and
            ``replica``, the index of the calling device.
        accepts_numpy: The forward, which is not ``differentiable``, also takes NumPy arrays. An
            eager call passes it those if the bottoms are on the CPU, and so compiles nothing.
        data: The function is ``(cfg) -> iterator of batches``; see `open_batches`.
        engine: The name of this variant, chosen by ``Net(engines=...)``.
        when: A predicate on the layer's definition, for layers that share a type name.
        select_engine: Given the `Evidence` in the net and its weights file, names the engine to
            use in place of this layer, or returns None. It runs unless an engine was chosen.
        upgrade_blobs: Maps the list of arrays in a weights file to the order of `order`.
        fixed_multipliers: ``lr_mult`` and ``decay_mult`` are 1, regardless of ``param``.
        init, load, backward, setup, shapes, indices, padding, example: The optional hooks, each of
            which is set by its ``def_`` method.
        surrogate: The backward is not the forward's derivative. `def_backward` sets it.
        allows_channels_last, mixed_axes, window, numpy_forward: The hooks for optimizations, which
            are set in the same way.
    """

    type: str
    forward: Callable[..., Any]
    config: Any = None
    bottoms: Count = 1
    tops: Count = 1
    pairwise: bool = False
    params: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    carry: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()
    accepts_integers: bool | Literal["declared"] = False
    differentiable: bool = True
    loss: bool = False
    residuals: bool = False
    elementwise: bool = False
    preserves_positions: bool = False
    reshapes: bool = False
    pools_regions: bool = False
    ignores_ties: bool = False
    channels_last: bool = False
    host: bool = False
    accepts_numpy: bool = False
    data: bool = False
    engine: str | None = None
    when: Callable[[LayerParameter], bool] | None = None
    select_engine: Callable[..., str | None] | None = None
    upgrade_blobs: Callable[[list[Any]], list[Any]] | None = None
    fixed_multipliers: bool = False

    init: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None
    surrogate: bool = False
    setup: Callable[..., Any] | None = None
    shapes: Callable[..., Any] | None = None
    indices: Callable[..., "Indices"] | None = None
    padding: Callable[..., "Padding"] | None = None
    example: Callable[..., Any] | None = None
    allows_channels_last: Callable[..., bool] | None = None
    mixed_axes: Callable[..., Iterable[int] | None] | None = None
    window: Callable[..., "WindowRule | None"] | None = None
    numpy_forward: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self.__doc__ = self.forward.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the forward function directly.

        Args:
            *args: ``cfg``, ``params`` and ``x``.
            **kwargs: The keyword arguments that the forward names.

        Returns:
            The result of the forward.
        """
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<jcaffe layer {self.type!r}>"

    def def_init(self, init: Function) -> Function:
        """Register the initializer of the layer's blobs.

        Args:
            init: ``(cfg, key, x) -> {name: array or pytree}``. ``x`` has only a shape and a
                dtype. If the layer declares no names, the result may be any pytree of parameters.

        Returns:
            ``init``, unchanged.
        """
        self.init = init
        return init

    def def_load(self, load: Function) -> Function:
        """Register a converter for the arrays of a weights file.

        Args:
            load: ``(name, stored, shape) -> array``, which may adapt ``stored`` to ``shape``.

        Returns:
            ``load``, unchanged.
        """
        self.load = load
        return load

    @overload
    def def_backward(self, backward: Function, *, surrogate: bool = False) -> Function: ...

    @overload
    def def_backward(self, *, surrogate: bool = False) -> Callable[[Function], Function]: ...

    def def_backward(self, backward: Any = None, *, surrogate: bool = False) -> Any:
        """Register the backward function, which `jax.grad` then uses.

        Use it as ``@layer.def_backward`` or ``@layer.def_backward(surrogate=True)``.

        Args:
            backward: ``(cfg, params, x, y, dy) -> (dparams, dx)``. Each gradient has the shape of
                its array, and is None for a label.
            surrogate: The backward intentionally differs from the forward's derivative, as in a
                straight-through estimator. The gradient checks report that, and do not fail.

        Returns:
            ``backward``, unchanged, or a decorator if it is omitted.
        """
        if backward is None:
            return functools.partial(self.def_backward, surrogate=surrogate)
        self.backward, self.surrogate = backward, surrogate
        return backward

    def def_setup(self, setup: Function) -> Function:
        """Register a function that runs once, when a net is built.

        It may name ``spec`` (the layer's definition), ``layers`` (those of the whole net), ``root``
        (the base of relative paths), ``warn`` (which adds the layer's location to a message),
        ``align`` (which returns the row and column of bottom 0 that the first pixel of bottom 1
        maps to) and ``cache`` (a dict that `Net.replace` preserves).

        Args:
            setup: ``(cfg, x)``. Its result replaces ``cfg`` unless it is None.

        Returns:
            ``setup``, unchanged.
        """
        self.setup = setup
        return setup

    def def_shapes(self, shapes: Function) -> Function:
        """Register a function that computes the top shapes without running the layer.

        Args:
            shapes: ``(cfg, x) -> [shape, ...]``, with one shape for each top. An integer or
                boolean top has a `jax.ShapeDtypeStruct` instead.

        Returns:
            ``shapes``, unchanged.
        """
        self.shapes = shapes
        return shapes

    def def_indices(self, indices: Function) -> Function:
        """Declare a bottom of indices, so that a net reports those that are out of range.

        Args:
            indices: ``(cfg, x) -> Indices``.

        Returns:
            ``indices``, unchanged.
        """
        self.indices = indices
        return indices

    def def_padding(self, padding: Function) -> Function:
        """Declare that the row count of the tops depends on the data.

        Args:
            padding: ``(cfg, x, y) -> Padding``.

        Returns:
            ``padding``, unchanged.
        """
        self.padding = padding
        return padding

    def def_example(self, example: Function) -> Function:
        """Register a generator of valid inputs for the gradient checks.

        Args:
            example: ``(cfg, key, x) -> x``, which receives normally distributed values and
                returns valid ones of the same shapes.

        Returns:
            ``example``, unchanged.
        """
        self.example = example
        return example

    def def_allows_channels_last(self, allows: Function) -> Function:
        """Register a predicate that restricts the channels-last layout.

        Args:
            allows: ``(cfg, x) -> bool``, False where ``channel_axis`` must stay 1. It may depend
                on the ranks of ``x``, but not on its sizes.

        Returns:
            ``allows``, unchanged.
        """
        self.allows_channels_last = allows
        return allows

    def def_mixed_axes(self, mixed_axes: Function) -> Function:
        """Declare the axes of bottom 0 along which the input cannot be split.

        Along any other axis, splitting the bottoms and concatenating the resulting tops leaves the
        result unchanged.

        Args:
            mixed_axes: ``(cfg, x) -> axes`` in Caffe's layout, or None where the forward is random
                or changes its state. It may depend on the ranks of ``x``, but not on its sizes.

        Returns:
            ``mixed_axes``, unchanged.
        """
        self.mixed_axes = mixed_axes
        return mixed_axes

    def def_window(self, window: Function) -> Function:
        """Declare the input pixels that each output pixel depends on.

        Args:
            window: ``(cfg, size) -> WindowRule | None``, for a bottom of ``(N, C, *size)``.

        Returns:
            ``window``, unchanged.
        """
        self.window = window
        return window

    def def_numpy_forward(self, forward: Function) -> Function:
        """Register a NumPy implementation of a layer that has no blobs.

        Args:
            forward: ``(cfg, params, x) -> y``, on NumPy arrays.

        Returns:
            ``forward``, unchanged.
        """
        self.numpy_forward = forward
        return forward

    @property
    def blocks(self) -> tuple[Any, ...]:
        """The classes in `config`."""
        if isinstance(self.config, tuple):
            return self.config
        return (self.config,) if self.config else ()

    @functools.cached_property
    def is_builtin(self) -> bool:
        """Whether the forward is one of jcaffe's own."""
        function = getattr(self.forward, "func", self.forward)  # Unwraps `functools.partial`.
        return str(getattr(function, "__module__", "")).startswith("jcaffe.layers.")

    @property
    def splits_program(self) -> bool:
        """Whether an eager call runs the layer by itself, between compiled segments."""
        return self.host or self.accepts_numpy or self.padding is not None

    @property
    def writes_params(self) -> bool:
        """Whether it is a host layer that may change its own parameters."""
        functions = filter(None, (self.forward, self.backward))
        return self.host and any("write_params" in get_keywords(function) for function in functions)

    def pack_bottoms(self, bottoms: tuple[Any, ...]) -> Any:
        """Convert a tuple of bottoms to the ``x`` that this layer's functions take.

        Args:
            bottoms: One value for each bottom.

        Returns:
            The first value if one bottom is declared, as in a pairwise layer, otherwise the tuple.
        """
        return bottoms[0] if self.bottoms == 1 else tuple(bottoms)

    def unpack_bottoms(self, x: Any) -> tuple[Any, ...]:
        """Convert an ``x`` or a ``dx`` to a tuple.

        Args:
            x: One value if one bottom is declared, otherwise a sequence.

        Returns:
            One value for each bottom.
        """
        return (x,) if self.bottoms == 1 else tuple(x)

    def get_blob_kind(self, blob: str) -> Literal["param", "state", "carry"]:
        """Classify one of the layer's blobs.

        Args:
            blob: A key of the dict that ``init`` returns.

        Returns:
            "param" if it is trained, "state" if it is only saved, or "carry" if it is neither.
        """
        if any(fnmatchcase(blob, pattern) for pattern in self.carry):
            return "carry"
        return "state" if any(fnmatchcase(blob, pattern) for pattern in self.state) else "param"

    def is_label(self, index: int, num_bottoms: int) -> bool:
        """Test whether a bottom is listed in `labels`, whose indices may be negative.

        Args:
            index: The non-negative index of the bottom.
            num_bottoms: The number of bottoms.

        Returns:
            True for a label.
        """
        return index in self.labels or index - num_bottoms in self.labels


class Padding(NamedTuple):
    """Along ``axis`` of every top, the first ``row_count`` rows are valid.

    An eager call removes the other rows. In a trace the net fills them with ``value``.

    Attributes:
        row_count: The number of valid rows, as an integer scalar.
        axis: The padded axis.
        value: The fill value of the padded rows.
    """

    row_count: Any
    axis: int = 0
    value: float = 0.0


class WindowRule(NamedTuple):
    """Which pixels of bottom 0 each pixel of top 0 depends on.

    Attributes:
        window: Only its high padding may depend on the size, unless ``kind`` is "global".
        kind: "transposed" slides the window over the top, as Deconvolution does. A "global" window
            covers the whole input. "crop" takes the top's size from bottom 1, and has a kernel of 1
            whose low padding is minus the offset.
        fill: The input value that is equivalent to the padding.
        is_average: The result is divided by the window's area, as in AVE pooling.
    """

    window: Window
    kind: Literal["sliding", "transposed", "global", "crop"] = "sliding"
    fill: float = 0.0
    is_average: bool = False

    def compute_top_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Compute the spatial size of the top. This does not apply if ``kind`` is "crop".

        Args:
            size: The spatial size of the bottom.

        Returns:
            The top's size along each spatial axis.
        """
        window = self.window
        return (
            window.compute_input_size(size)
            if self.kind == "transposed"
            else window.compute_output_size(size)
        )


class Indices(NamedTuple):
    """The valid range of a bottom that holds indices.

    Attributes:
        bottom: The index of that bottom.
        size: The exclusive upper bound of its values.
        ignore: A value that is skipped and not reported.
        what: The first noun in the error "label 3 is out of range for 3 classes".
        of: The last noun in that error.
    """

    bottom: int
    size: int
    ignore: int | None = None
    what: str = "label"
    of: str = "classes"

    def decode_values(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Truncate ``values`` to integers and check their range.

        Args:
            values: The bottom, of any shape.

        Returns:
            Three arrays of that shape: int32 indices, with 0 for those out of range; a mask of
            the values that are not ignored; and a mask of the invalid values.
        """
        is_integer = values.dtype.kind in "biu"  # A narrow dtype cannot hold `size` or `ignore`.
        truncated = values.astype(int) if is_integer else jnp.trunc(values)
        is_counted = (
            jnp.ones(truncated.shape, bool) if self.ignore is None else truncated != self.ignore
        )
        is_in_range = (truncated >= 0) & (truncated < self.size)
        return (
            jnp.where(is_in_range, truncated, 0).astype(jnp.int32),
            is_counted,
            is_counted & ~is_in_range,
        )


@functools.lru_cache(maxsize=4096)
def get_keywords(function: Callable[..., Any]) -> frozenset[str]:
    """List the parameters that a layer function takes by name.

    Args:
        function: A forward or a hook.

    Returns:
        The names of the parameters that are keyword-only, have a default, or follow the third.
    """
    parameters = inspect.signature(function).parameters.values()
    return frozenset(
        p.name
        for i, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY
        or (p.kind is p.POSITIONAL_OR_KEYWORD and (i >= 3 or p.default is not p.empty))
    )


def invoke_hook(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Call one of a layer's functions with those of the offered keywords that it names.

    Args:
        function: A forward or a hook.
        *args: Its positional arguments.
        **offered: The available keyword arguments.

    Returns:
        The result of ``function``.
    """
    accepted_keywords = get_keywords(function)
    return function(
        *args, **{name: value for name, value in offered.items() if name in accepted_keywords}
    )
