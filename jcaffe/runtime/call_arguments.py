"""Reports arguments of a net's methods that are swapped, or of the wrong type or layout."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jcaffe._utils.tracing import is_traced
from jcaffe.errors import Error, NetError, describe_value
from jcaffe.graph.ir import Plan
from jcaffe.registry import flatten_blobs

_ARGUMENT_ORDER = "The order is (params, state, inputs), where state is {} if the net has none"


class _Required:
    def __repr__(self) -> str:
        return "<required>"


# The default of `inputs`. Without one, Python would blame `inputs` for a forgotten `state`.
REQUIRED: Any = _Required()


def check_key(key: Any, error_type: type[Error] = NetError) -> None:
    """Raise unless ``key`` is one typed key, or one key from `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.ndim:
                raise error_type(f"key must be one JAX key, not keys of shape {key.shape}")
            return
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):
            return
    raise error_type(f"key must be a JAX key such as jax.random.key(0), not {describe_value(key)}")


def check_train(train: Any) -> None:
    """Raise `NetError` unless ``train`` is a concrete boolean or None."""
    if is_traced(train):
        raise NetError(
            "train selects the program to compile, so it cannot be traced: pass "
            'static_argnames="train" to jax.jit'
        )
    if not (train is None or (isinstance(train, int | np.bool_) and train in (0, 1))):
        raise NetError(f"train must be True, False or None, not {describe_value(train)}")


def check_weights_dtype(dtype: Any) -> None:
    """Raise `NetError` unless ``dtype`` names a dtype. Flax's ``init`` takes inputs instead."""
    if isinstance(dtype, jax.Array | np.ndarray | Mapping | tuple | list):
        raise NetError(
            f"dtype must be a float type, not {describe_value(dtype)}. The weights' shapes follow "
            "from the net, so no example input is needed"
        )
    try:
        jax.numpy.dtype(dtype)
    except TypeError:
        raise NetError(f"dtype must be a float type, not {describe_value(dtype)}") from None


def check_weights_pair(plan: Plan, pair: Any, argument: str) -> None:
    """Raise `NetError` unless ``pair``, the value of ``argument``, is ``(params, state)``."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise NetError(f"{argument} must be True or (params, state), not {describe_value(pair)}")
    check_weights(plan, *pair)


def check_weights(plan: Plan, params: Any, state: Any) -> None:
    """Raise `NetError` if the trees are swapped or malformed. Unused layers may be absent."""
    trees = {"params": params, "state": state}
    for name, tree in trees.items():
        if not isinstance(tree, Mapping):
            raise NetError(
                "params and state must be the two dicts that init or load returns, as in "
                f"`params, state = net.init(key)`, but {name} is {describe_value(tree)}"
            )
        for blob in plan.inputs.keys() & tree.keys():
            if isinstance(tree[blob], jax.Array | np.ndarray):
                raise NetError(f'{name} contains the input "{blob}". {_ARGUMENT_ORDER}')
    for ref in plan.parameter_refs:
        name, other_name = ("params", "state") if ref.kind == "param" else ("state", "params")
        tree, (layer, blob) = trees[name], ref.owner
        if isinstance(tree.get(layer), jax.Array | np.ndarray):
            raise NetError(
                f'{name}["{layer}"] must be a dict of arrays by blob name, such as "{blob}", not '
                f"{describe_value(tree[layer])}"
            )
        if _has_entry(tree, layer, blob):
            continue
        if _has_entry(tree, layer, blob + "/0" * len(ref.shape)):
            raise NetError(f'{name}["{layer}"]["{blob}"] must be an array, not a list')
        if _has_entry(trees[other_name], layer, blob):
            raise NetError(f'params and state are swapped: "{blob}" of "{layer}" belongs in {name}')
        for wrapper in tree:
            if _has_entry(tree[wrapper], layer, blob):
                raise NetError(f'{name} is nested one level too deep: pass {name}["{wrapper}"]')


def _has_entry(tree: Any, layer: str, blob: str) -> bool:
    return isinstance(tree, Mapping) and blob in flatten_blobs(tree.get(layer))


def _check_blob_arguments(plan: Plan, inputs: Any, outputs: Any, nudges: Any) -> None:
    """Raise `NetError` unless the three arguments are collections that use blob names."""
    if not isinstance(inputs, Mapping):
        raise NetError(
            f"inputs must be a dict of arrays, with the keys {list(plan.inputs)}, not "
            f"{describe_value(inputs)}"
        )
    if not isinstance(nudges, Mapping | None):
        raise NetError(f"nudges must be a dict of arrays, not {describe_value(nudges)}")
    for name, value in (nudges or {}).items():
        if value is None or isinstance(value, str):
            raise NetError(f'the nudge of "{name}" must be an array, not {describe_value(value)}')
    if not isinstance(outputs, Iterable | None):
        raise NetError(f"outputs must be a list of blob names, not {describe_value(outputs)}")
    arguments = {"inputs": inputs, "outputs": outputs, "nudges": nudges}
    for argument, names in arguments.items():
        for name in () if names is None else names:
            if not isinstance(name, str):
                raise NetError(f"{argument} must name blobs by str, not by {describe_value(name)}")


def _check_image_layout(plan: Plan, inputs: Mapping[str, Any], *, has_failed: bool) -> None:
    """Raise `NetError` for an image batch that is (N, H, W, C).

    Before a call, only the exact transpose of the declared shape is rejected, which a flattening
    layer would accept silently. With ``has_failed``, the channel count is sufficient evidence.
    """
    for name, blob in plan.inputs.items():
        value, built = inputs.get(name), plan.shapes[blob]
        shape = value.shape if isinstance(value, jax.Array | np.ndarray) else ()
        if len(shape) == len(built) == 4 and shape[3] == built[1] != shape[1]:
            is_transpose = shape[1:3] == built[2:] and built[1] > 1 and bool(plan.parameter_refs)
            if has_failed or is_transpose:
                raise NetError(
                    f'{plan.source}: "{name}" has the shape {shape}, which looks like NHWC, but '
                    f"the net takes NCHW, like {built}. Use x.transpose(0, 3, 1, 2)"
                )


def check_arguments(
    plan: Plan, params: Any, state: Any, inputs: Any, outputs: Any = None, nudges: Any = None
) -> None:
    """Raise `NetError` if the arguments of a call are swapped, or of the wrong type."""
    if inputs is REQUIRED:
        raise NetError(f"state or inputs is missing. {_ARGUMENT_ORDER}")
    check_weights(plan, params, state)
    _check_blob_arguments(plan, inputs, outputs, nudges)


class CheckedCall:
    """A context for one call, which replaces an exception that a mistaken argument explains.

    Most checks run only after a failure, so that they add no time to a valid call.
    """

    def __init__(
        self,
        plan: Plan,
        params: Any,
        state: Any,
        inputs: Any,
        key: Any,
        outputs: Any = None,
        nudges: Any = None,
    ) -> None:
        self._plan, self._inputs = plan, inputs
        self._arguments = params, state, inputs, outputs, nudges
        if not (type(params) is type(state) is type(inputs) is dict):
            check_arguments(plan, params, state, inputs)
        if key is not None:
            check_key(key)
        _check_image_layout(plan, inputs, has_failed=False)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, Exception):
            return
        try:
            check_arguments(self._plan, *self._arguments)
            _check_image_layout(self._plan, self._inputs, has_failed=True)
        except NetError as mistake:
            raise mistake from None
