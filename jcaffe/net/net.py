"""`Net`, with the methods that take or return weights."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jcaffe import compose, formats
from jcaffe._utils.fork_guard import check_not_forked
from jcaffe._utils.tracing import is_traced
from jcaffe.backends import get_backend
from jcaffe.data.prefetching import Prefetched
from jcaffe.errors import NetError, describe_value
from jcaffe.formats.files import FilePath, check_path
from jcaffe.graph import ParameterTree, file_usage, weights
from jcaffe.net.base import NetBase
from jcaffe.passes.perturbations import get_perturbation_name
from jcaffe.passes.total_loss import get_loss_name
from jcaffe.registry import Blobs
from jcaffe.runtime import blob_arguments, call_arguments, data_streams
from jcaffe.runtime.compiler import compile_plan
from jcaffe.runtime.constant_folding import ConstantFolder
from jcaffe.runtime.executor import IndexErrors
from jcaffe.runtime.requests import Request, compile_request, prune_for_request

Inputs = Mapping[str, ArrayLike]


class ForwardResult(NamedTuple):
    """Outputs, state, loss and index errors of one forward pass.

    Attributes:
        outputs: The requested blobs, by name.
        state: The updated state.
        loss: The scalar weighted loss, or None if it was not requested.
        faults: Records of out-of-range labels and indices, for `Net.raise_faults`.
    """

    outputs: Blobs
    state: ParameterTree
    loss: jax.Array | None
    faults: IndexErrors


class Net(NetBase):
    """An immutable net. Weights are passed separately, as the pytrees ``params`` and ``state``.

    >>> net = Net.from_string('''
    ...     layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }
    ...     layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
    ...             inner_product_param { num_output: 4 } }''')
    >>> params, state = net.init(jax.random.key(0))
    >>> out, state = net.apply(params, state, {"x": np.ones((2, 3))})
    >>> out["y"].shape
    (2, 4)

    Nets with equal definitions, options and layer code are equal, so a net can be a static
    argument of `jax.jit`. A net can be pickled, with its users' layers.

    Args:
        definition: The parsed net. `from_prototxt` and `from_string` parse one from text.
        phase: "train" or "test".
        level: The level that ``include`` and ``exclude`` rules are matched against.
        stages: The stages that those rules are matched against, in addition to the definition's.
        root: The base directory of the definition's relative paths.
        shapes: Input shapes by blob name. They override the definition's, and allow a net to be
            built without its data source.
        train: Overrides whether layers use their training behavior. ``phase`` still selects the
            layers.
        engines: The layer variant to use, by layer name or by type.
        weights: A weights file, or its parsed layers, from which unspecified engines are inferred.
            The net retains only its layer types and blob shapes; `load` reads the values.
        catalog: Layer implementations that override the registry, such as another net's
            ``catalog``.
        backward: "hand" uses each layer's backward. "auto" applies autodiff to the forwards.
        compute_dtype: Reduced precision. With "bfloat16", layers compute in it, while weights and
            losses stay float32. With "tf32", an accelerator rounds only the operands of products.
        optimise: If False, runs the unoptimized plan, with no passes and only XLA's operators.

    Raises:
        NetError: If the definition or an option is invalid.
    """

    def init(
        self, key: jax.Array, dtype: DTypeLike = jnp.float32
    ) -> tuple[ParameterTree, ParameterTree]:
        """Initialize the weights from the layers' fillers.

        Args:
            key: A JAX random key.
            dtype: The weights' floating-point dtype. float64 requires `jax.enable_x64`.

        Returns:
            ``(params, state)``, each ``{layer: {blob: array}}``, in Caffe's layouts.
        """
        check_not_forked()
        call_arguments.check_key(key)
        call_arguments.check_weights_dtype(dtype)
        return weights.initialize_missing_weights(self.plan, {}, key, dtype)

    def load(
        self,
        path: FilePath | bytes,
        *,
        partial: tuple[ParameterTree, ParameterTree] | bool = False,
        prefix: str | Sequence[str] = "",
        skip: str | Sequence[str] = (),
        dtype: DTypeLike = jnp.float32,
    ) -> tuple[ParameterTree, ParameterTree]:
        """Read the weights from a .caffemodel or HDF5 file.

        Args:
            path: The file's path, or its contents.
            partial: Initial values for layers that the file lacks, for fine-tuning:
                ``(params, state)``, or True to use the fillers. A warning names those layers.
                If False, the file must contain every layer that has weights.
            prefix: The prefix that the file's layer names have in this net, or several prefixes.
            skip: The names of layers that keep their initial values, such as a resized head.
            dtype: The weights' floating-point dtype.

        Returns:
            ``(params, state)``, as from `init`.

        Raises:
            FormatError: If the file cannot be parsed.
            WeightsError: If a layer is missing or its blobs do not match the net.
        """
        check_not_forked()
        call_arguments.check_weights_dtype(dtype)
        if not isinstance(partial, bool):
            call_arguments.check_weights_pair(self.plan, partial, "partial")
        if not isinstance(path, bytes):
            check_path(path)
        source = "the weights buffer" if isinstance(path, bytes) else os.fspath(path)
        file_usage.check_writers([self.plan], self.root, [source])
        stored = formats.read_weights(path)
        plan, stored = compose.select_stored_layers(self.plan, stored, prefix, skip)
        stored_weights = weights.match_stored_weights(plan, stored, source, partial=bool(partial))
        initial_weights = {} if isinstance(partial, bool) else weights.flatten_by_owner(*partial)
        return weights.initialize_missing_weights(
            self.plan, initial_weights | stored_weights, jax.random.key(0), dtype
        )

    def save(
        self,
        path: FilePath,
        params: ParameterTree,
        state: ParameterTree,
        diffs: ParameterTree | None = None,
    ) -> None:
        """Write the weights to a file, atomically.

        Args:
            path: The output path. The format is HDF5 if it ends in ``.h5``, and otherwise
                .caffemodel.
            params: Trainable weights, ``{layer: {blob: array}}``.
            state: Non-trainable state, in the same format.
            diffs: Gradients with the structure of ``params``, to store as the blobs' ``diff``.

        Raises:
            WeightsError: If an array's shape does not match the net.
        """
        check_not_forked()
        check_path(path, "the first argument, path,")
        call_arguments.check_weights(self.plan, params, state)
        if diffs is not None and not isinstance(diffs, Mapping):
            raise NetError(f"diffs must be a dict like params, not {describe_value(diffs)}")
        file_usage.check_output(self.plan, self.root, path)
        formats.write_weights(
            path, weights.to_stored_layers(self.plan, params, state, diffs), self.name
        )

    def batches(
        self, seed: int = 0, *, start: int = 0, shard: tuple[int, int] = (0, 1)
    ) -> Prefetched[dict[str, np.ndarray]]:
        """Iterate over batches from the net's data layers, with prefetching.

        Args:
            seed: The seed for shuffling and augmentation.
            start: The number of initial batches to skip.
            shard: ``(index, count)``, to read one of ``count`` shards of the data.

        Returns:
            An iterator of dicts from top name to NumPy array, suitable as ``inputs`` of `apply`.
        """
        return data_streams.iterate_batches(self.plan, self.root, seed, start, shard)

    def apply(
        self,
        params: ParameterTree,
        state: ParameterTree,
        inputs: Inputs = call_arguments.REQUIRED,
        *,
        key: jax.Array | None = None,
        train: bool | None = None,
        outputs: Sequence[str] | None = None,
        nudges: Inputs | None = None,
    ) -> tuple[Blobs, ParameterTree]:
        """Run the forward pass.

        Any blob can be an input or an output, and only the layers between them run.

        Args:
            params: Trainable weights, ``{layer: {blob: array}}``.
            state: Non-trainable state, in the same format.
            inputs: Arrays by blob name, in Caffe's layouts, such as (N, C, H, W) for images.
            key: A JAX random key, required if a stochastic layer such as Dropout runs.
            train: Whether layers such as Dropout and BatchNorm use their training behavior in this
                call. None follows the net. Each mode is compiled once, and runs the same layers.
            outputs: The names of the blobs to return. Defaults to the net's `outputs`.
            nudges: Perturbations to add to blobs, by name. The gradient with respect to a zero
                perturbation is the blob's gradient.

        Returns:
            ``(outputs, state)``: the output arrays by name, and the updated state.

        Raises:
            NetError: If a blob name is unknown, or an input is missing or has an invalid shape.
            DataError: If a label or index is out of range, outside `jax.jit`.
        """
        result = self.run(
            params, state, inputs, key=key, train=train, outputs=outputs, nudges=nudges
        )
        self.raise_faults(result.faults)
        return result.outputs, result.state

    def loss(
        self,
        params: ParameterTree,
        state: ParameterTree,
        inputs: Inputs = call_arguments.REQUIRED,
        *,
        key: jax.Array | None = None,
        train: bool | None = None,
        outputs: Sequence[str] | None = None,
        nudges: Inputs | None = None,
    ) -> tuple[jax.Array, tuple[Blobs, ParameterTree]]:
        """Run the forward pass and compute the weighted loss.

        Args:
            params: Trainable weights, ``{layer: {blob: array}}``.
            state: Non-trainable state, in the same format.
            inputs: Arrays by blob name, in Caffe's layouts, such as (N, C, H, W) for images.
            key: A JAX random key, as in `apply`.
            train: The mode of this call, as in `apply`.
            outputs: The names of the blobs to return. Defaults to the net's `outputs`.
            nudges: Perturbations to add to blobs, as in `apply`.

        Returns:
            ``(loss, (outputs, state))`` with a scalar ``loss``, for `jax.grad` with
            ``has_aux=True``.

        Raises:
            NetError: If no top has a loss weight.
        """
        if not self.plan.loss_weights:
            raise NetError(
                f"{self.definition.source}: in the {self.phase} phase, the net has no loss layer "
                "and no top with a loss_weight"
            )
        result = self.run(
            params, state, inputs, key=key, train=train, outputs=outputs, nudges=nudges, loss=True
        )
        self.raise_faults(result.faults)
        assert result.loss is not None
        return result.loss, (result.outputs, result.state)

    def predictor(
        self,
        params: ParameterTree,
        state: ParameterTree,
        outputs: Sequence[str] | None = None,
        *,
        train: bool | None = None,
    ) -> Callable[..., Blobs]:
        """Compile an inference function for constant weights, which are preprocessed once.

        Args:
            params: Trainable weights, ``{layer: {blob: array}}``.
            state: Non-trainable state, in the same format.
            outputs: The names of the blobs to return. Defaults to the net's `outputs`.
            train: The mode of the function, as in `apply`.

        Returns:
            A function ``predict(inputs, key=None)`` that returns the output arrays by name.
        """
        check_not_forked()
        call_arguments.check_arguments(self.plan, params, state, {}, outputs)
        output_blobs = blob_arguments.resolve_output_names(self.plan, outputs)
        request = Request(frozenset(self.plan.inputs.values()), output_blobs, outputs is None)
        plan = prune_for_request(self._get_plan(train), request)
        # Copy the weights, because the caller may donate its arrays later.
        params, state = jax.tree.map(jnp.array, (params, state))
        is_concrete = not any(map(is_traced, jax.tree.leaves((params, state))))
        constant_folder = ConstantFolder((params, state)) if is_concrete else None
        program = compile_plan(plan, self.mode, is_inference=True, constant_folder=constant_folder)

        def predict(inputs: Inputs, key: jax.Array | None = None) -> Blobs:
            check_not_forked()
            with call_arguments.CheckedCall(self.plan, params, state, inputs, key):
                blobs = blob_arguments.convert_inputs(self.plan, inputs)
                blob_arguments.check_required_inputs(self.plan, plan, blobs)
                result = program(params, state, blobs, key)
            self.raise_faults(result.faults)
            return result.blobs

        return predict

    def run(
        self,
        params: ParameterTree,
        state: ParameterTree,
        inputs: Inputs = call_arguments.REQUIRED,
        *,
        key: jax.Array | None = None,
        train: bool | None = None,
        outputs: Sequence[str] | None = None,
        nudges: Inputs | None = None,
        loss: bool = False,
    ) -> ForwardResult:
        """Run the forward pass, and return index errors instead of raising them.

        A compiled loop can collect ``faults`` and pass them to `raise_faults` afterwards.

        Args:
            params: Trainable weights, ``{layer: {blob: array}}``.
            state: Non-trainable state, in the same format.
            inputs: Arrays by blob name, in Caffe's layouts, such as (N, C, H, W) for images.
            key: A JAX random key, as in `apply`.
            train: The mode of this call, as in `apply`.
            outputs: The names of the blobs to return. Defaults to the net's `outputs`.
            nudges: Perturbations to add to blobs, as in `apply`.
            loss: Whether to compute the weighted loss.

        Returns:
            A named tuple ``(outputs, state, loss, faults)``. ``loss`` is None unless requested.
        """
        check_not_forked()
        plan = self._get_plan(train)
        with call_arguments.CheckedCall(plan, params, state, inputs, key, outputs, nudges):
            blobs, nudges = blob_arguments.convert_inputs(plan, inputs), nudges or {}
            request = Request(
                frozenset(blobs),
                blob_arguments.resolve_output_names(plan, outputs),
                keep_sink_nodes=outputs is None,
                include_loss=loss,
                perturbed_blobs=frozenset(blob_arguments.resolve_output_names(plan, list(nudges))),
            )
            program = self._programs.get_or_create(
                (get_backend(self.optimise), plan, request),
                lambda: compile_request(plan, request, self.mode),
            )
            blobs |= {get_perturbation_name(plan, n): jnp.asarray(x) for n, x in nudges.items()}
            blobs, state, faults = program(params, state, blobs, key)
        total_loss = blobs.pop(get_loss_name(plan)) if loss else None
        return ForwardResult(blobs, state, total_loss, faults)

    def raise_faults(self, faults: IndexErrors) -> None:
        """Raise an error for the first out-of-range label or index that `run` recorded.

        Traced values are ignored: inside `jax.jit`, the affected layer outputs NaN instead.

        Args:
            faults: The ``faults`` of one result of `run`, or of several stacked by `jax.lax.scan`.

        Raises:
            DataError: If a label or index was out of range.
        """
        if not isinstance(faults, Mapping):
            raise NetError(f"faults must be a result's faults, not {describe_value(faults)}")
        blob_arguments.raise_faults(self.plan, faults)


def check_is_net(value: Any) -> None:
    """Raise `NetError` unless ``value``, a function's ``net`` argument, is a `Net`."""
    if not isinstance(value, Net):
        raise NetError(
            f"net must be a jcaffe.Net, as from Net.from_prototxt or Net.from_layers, not "
            f"{describe_value(value)}"
        )
