"""Flax NNX adapters: a net as a module, and a module as a layer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jcaffe import registry
from jcaffe.errors import NetError, WeightsError, add_error_location, describe_value
from jcaffe.formats.files import FilePath
from jcaffe.graph import ParameterTree
from jcaffe.net import Net, check_is_net
from jcaffe.registry import Blobs, Layer, flatten_blobs
from jcaffe.runtime.blob_arguments import resolve_output_names
from jcaffe.runtime.call_arguments import check_weights

_FACTORY_CONTRACT = "jcaffe.nnx.layer takes a function (cfg, x, rngs) -> nnx.Module"


class Frozen(nnx.Variable[Any]):
    """A weight with ``lr_mult: 0``. It is not an `nnx.Param`, so optimizers do not update it.

    The constructor's arguments are those of `nnx.Variable`.
    """


class Module(nnx.Module):
    """A net as an NNX module, with weights as `nnx.Param` and statistics as `nnx.BatchStat`.

    The initial mode follows the net's phase. ``train()`` and ``eval()`` change the layers'
    behavior, but not which layers are included.

    Args:
        net: The net to wrap.
        params: Trainable weights, as from `jcaffe.Net.load`. If None, the fillers initialize both
            ``params`` and ``state``.
        state: Non-trainable state that corresponds to ``params``.
        outputs: A blob name, to return one array, or a sequence of names, to return a dict.
            Defaults to the net's outputs, as one array if there is only one.
        rngs: Random streams: ``params`` for the fillers and ``dropout`` for stochastic layers.

    Raises:
        NetError: If both ``params`` and ``rngs`` are None.
    """

    def __init__(
        self,
        net: Net,
        params: ParameterTree | None = None,
        state: ParameterTree | None = None,
        *,
        outputs: str | Sequence[str] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_is_net(net)
        if not isinstance(rngs, nnx.Rngs | None):
            raise NetError(
                f"rngs must be an nnx.Rngs, as in nnx.Rngs(0), not {describe_value(rngs)}"
            )
        if isinstance(params, nnx.Rngs):
            raise NetError("pass the random streams by keyword, as in rngs=nnx.Rngs(0)")
        if params is None:
            if rngs is None:
                raise NetError("pass either params and state, or rngs to initialize them")
            params, state = net.init(rngs.params())
        check_weights(net.plan, params, state or {})
        if outputs is None:
            outputs = net.outputs[0] if len(net.outputs) == 1 else net.outputs
        resolve_output_names(net.plan, outputs)
        self.net = net
        self.outputs = outputs if isinstance(outputs, str) else tuple(outputs)
        self.deterministic = net.phase == "test"
        self.rngs = nnx.data(rngs.dropout.fork() if rngs is not None else None)

        variable_types = {"param": nnx.Param, "state": nnx.BatchStat, "carry": nnx.Cache}
        blobs: dict[str, dict[str, Any]] = {}
        for ref in net.plan.parameter_refs:
            variable_type = (
                Frozen if ref.kind == "param" and not ref.lr_mult else variable_types[ref.kind]
            )
            with add_error_location(net.plan.source, WeightsError):
                value = ref.read(params, state or {})
            blobs.setdefault(ref.owner[0], {})[ref.name] = variable_type(value)
        self.blobs = nnx.data(blobs)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Set the mode. `nnx.view` calls this method.

        Args:
            deterministic: True for evaluation, False for training, or None to keep the mode.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, /, *arrays: Any, key: jax.Array | None = None, **named_inputs: Any) -> Any:
        """Run the forward pass and update the module's state.

        Args:
            *arrays: The inputs in the order of ``net.inputs``, or one dict of inputs by name.
            key: A JAX random key that overrides the ``dropout`` stream, which is used only in
                training.
            **named_inputs: Inputs by blob name.

        Returns:
            One array if ``outputs`` is a name, and otherwise a dict of arrays by name.
        """
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            named_inputs = {**arrays[0], **named_inputs}
            arrays = ()
        if len(arrays) > len(self.net.inputs):
            raise NetError(f"got {len(arrays)} arrays for the inputs {list(self.net.inputs)}")
        inputs = dict(zip(self.net.inputs, arrays, strict=False)) | named_inputs
        if key is None and self.rngs is not None and not self.deterministic:
            key = self.rngs()
        params, previous_state = self.weights()
        out, state = self.net.apply(
            params,
            previous_state,
            inputs,
            key=key,
            outputs=self.outputs,
            train=not self.deterministic,
        )
        for layer, tree in state.items():
            for name, value in flatten_blobs(tree).items():
                # Evaluation does not write statistics, so it also works on a closed-over module.
                if not self.deterministic or isinstance(self.blobs[layer][name], nnx.Cache):
                    self.blobs[layer][name].set_value(value)
        return out[self.outputs] if isinstance(self.outputs, str) else out

    def weights(self) -> tuple[ParameterTree, ParameterTree]:
        """Extract the current weights.

        Returns:
            ``(params, state)``, in the format that `jcaffe.Net.apply` accepts.
        """
        owners = (ref.owner for ref in self.net.plan.parameter_refs)
        return self.net.plan.build_trees(
            {(layer, name): self.blobs[layer][name][...] for layer, name in owners}
        )

    def save(self, path: FilePath) -> None:
        """Write the current weights to a file, as `jcaffe.Net.save` does.

        Args:
            path: The output path.
        """
        self.net.save(path, *self.weights())


def layer(type: str, **declarations: Any) -> Callable[[Callable[..., Any]], Layer]:
    """Register an NNX module as a layer type, differentiated by autodiff.

    The module is called with the bottoms, in Caffe's layouts. Its `nnx.Param` variables become the
    layer's ``params``, and its other variables the layer's ``state``.

    Args:
        type: The layer's type name.
        **declarations: Keyword arguments of `jcaffe.layer`.

    Returns:
        A decorator that takes a factory ``(cfg, x, rngs) -> nnx.Module`` and returns the registered
        layer. The factory may use only the shape and dtype of ``x``.
    """
    register_forward = registry.layer(
        type, params=("params/*",), state=("state/*",), **declarations
    )

    def register_layer(module_factory: Callable[..., Any]) -> Layer:
        if inspect.isclass(module_factory) or isinstance(module_factory, nnx.Module):
            raise TypeError(f"{_FACTORY_CONTRACT}, not {describe_value(module_factory)}")

        @register_forward
        def forward(cfg: Any, params: Blobs, x: Any, *, key: Any, train: bool, state: Blobs) -> Any:
            # The initial weights are overwritten before use, so XLA removes their sampling.
            module = module_factory(cfg, x, nnx.Rngs(jax.random.key(0) if key is None else key))
            if train and key is None and jax.tree.leaves(nnx.state(module, nnx.RngState)):
                raise ValueError("the module has a random stream and requires a key")
            variables = _collect_variables(module)
            for name, value in (params | state).items():
                variables[name].set_value(value)
            module.train() if train else module.eval()
            y = module(*forward.unpack_bottoms(x))
            return y, {name: variables[name][...] for name in state}

        @forward.def_init
        def init(cfg: Any, key: jax.Array, x: Any) -> Blobs:
            module = module_factory(cfg, x, nnx.Rngs(key))
            if not isinstance(module, nnx.Module):
                raise NetError(f"{_FACTORY_CONTRACT}, but it returned {describe_value(module)}")
            return {name: v[...] for name, v in _collect_variables(module).items()}

        forward.__doc__ = module_factory.__doc__
        return forward

    return register_layer


def _collect_variables(module: nnx.Module) -> dict[str, Any]:
    """Return the variables of ``module`` by blob name, which is the variable's path."""
    return {
        "/".join(["params" if isinstance(node, nnx.Param) else "state", *map(str, path)]): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }
