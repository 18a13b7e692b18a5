"""Writes a definition as a prototxt, with Caffe's equivalents of its Python objects."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jcaffe import formats
from jcaffe.compose.fields import create_spec, has_initializer, map_fillers
from jcaffe.compose.python_values import ArrayValue, FunctionValue
from jcaffe.errors import NetError, SourceLocation, add_error_location
from jcaffe.fillers import Initializer
from jcaffe.graph import Node, Plan
from jcaffe.graph.names import make_unique_name
from jcaffe.graph.type_inference import init_blobs
from jcaffe.schema import FillerParameter, LayerParameter, NetParameter, ParamSpec

MIN_SAMPLE_COUNT = 2**15  # Estimates a standard deviation to within about 1%.
MAX_REPEAT_COUNT = 128

_INITIALIZER_COMMENT = "# Each JAX initializer is written as a filler of its mean and variance.\n"
_FROZEN = ParamSpec(lr_mult=0.0, decay_mult=0.0)


def format_prototxt(definition: NetParameter, plan: Plan) -> str:
    """Return the text of ``definition``, from which ``plan`` was built.

    Raises:
        NetError: If a layer is a Lambda.
    """
    nodes = {id(node.spec): node for node in plan.nodes}
    specs, comment = [], ""
    for spec in definition.layer:
        with add_error_location(SourceLocation(definition.source, spec.line, spec.name, spec.type)):
            if isinstance(spec.python_value, FunctionValue):
                function = spec.python_value.function
                raise NetError(
                    f"a prototxt cannot hold the function {getattr(function, '__name__', function)}"
                    "; register it as a layer type with @jcaffe.layer"
                )
            if has_initializer(spec):
                if id(spec) not in nodes:
                    raise NetError(
                        "its JAX initializer can be written only by a net whose phase includes it"
                    )
                spec, comment = _replace_initializers(plan, nodes[id(spec)]), _INITIALIZER_COMMENT
        specs.append(spec)
    specs = _replace_constants(specs)
    return comment + formats.to_text(dataclasses.replace(definition, layer=tuple(specs)))


def _replace_initializers(plan: Plan, node: Node) -> LayerParameter:
    """The node's definition, with a Caffe filler for each JAX initializer."""
    requested_shapes: dict[int, list[Any]] = {}

    def add_recorder(filler: FillerParameter) -> FillerParameter:
        if not (initializer := filler.initializer):
            return filler

        def record_shape(key: jax.Array, shape: Any, dtype: Any) -> Any:
            requested_shapes.setdefault(id(initializer), []).append(shape)
            return initializer.function(key, shape, dtype)

        return FillerParameter(initializer=Initializer(record_shape, initializer.is_weight))

    call = node.call._replace(cfg=map_fillers(node.cfg, add_recorder))
    xs = plan.get_abstract_bottoms(node)
    jax.eval_shape(lambda: init_blobs(call, jax.random.key(0), xs).values)

    def convert_filler(filler: FillerParameter) -> FillerParameter:
        if not filler.initializer:
            return filler
        # DummyData's fillers make its tops, and not its blobs.
        top_shapes = [plan.shapes[top] for top in node.tops[:1] if node.layer.data]
        return _fit_filler(
            filler.initializer, requested_shapes.get(id(filler.initializer), top_shapes)
        )

    return map_fillers(node.spec, convert_filler)


def _fit_filler(initializer: Initializer, shapes: list[Any]) -> FillerParameter:
    """The constant or gaussian filler that has the moments of a sample in ``shapes``."""
    if not (size := sum(map(math.prod, shapes))):
        return FillerParameter()
    repeat_count = min(-(-MIN_SAMPLE_COUNT // size), MAX_REPEAT_COUNT)
    samples = (
        initializer.function(jax.random.key(seed), shape, np.float32)
        for seed, shape in enumerate(shapes * repeat_count)
    )
    values = np.concatenate([np.asarray(sample).ravel() for sample in samples])
    if values.min() == values.max():
        return FillerParameter(value=float(values[0]))
    mean, std = values.mean(dtype=np.float64), values.std(dtype=np.float64)
    is_centered = abs(mean) < 5 * std / math.sqrt(values.size)
    return FillerParameter(
        type="gaussian", mean=0.0 if is_centered else float(f"{mean:.3g}"), std=float(f"{std:.3g}")
    )


def _replace_constants(specs: list[LayerParameter]) -> list[LayerParameter]:
    """Write a Constant as a frozen Parameter, and a product with one as a frozen InnerProduct."""
    arrays: dict[str, np.ndarray] = {}
    names = {spec.name for spec in specs}

    def freeze_blob(
        spec: LayerParameter, type_name: str, blob: np.ndarray, **settings: Any
    ) -> LayerParameter:
        return dataclasses.replace(
            spec,
            # A weights file stores no blob under the layer's own name, which Caffe would reject.
            name=make_unique_name(f"{spec.name}_frozen", names),
            type=type_name,
            bottom=spec.bottom[:1],
            param=(_FROZEN,),
            blobs=(blob,),
            blocks=create_spec(type_name, settings).blocks,
            python_value=None,
        )

    results = []
    for spec in specs:
        if isinstance(spec.python_value, ArrayValue):
            arrays[spec.top[0]] = array = spec.python_value.array
            spec = freeze_blob(spec, "Parameter", array, shape=array.shape)
        elif (
            spec.type == "MatMul"
            and not spec.blocks
            and np.ndim(arrays.get(spec.bottom[1], ())) == 2
        ):
            weight = arrays[spec.bottom[1]].T
            settings = {"num_output": len(weight), "axis": -1, "bias_term": False}
            spec = freeze_blob(spec, "InnerProduct", weight, **settings)
        results.append(spec)
    unused = {blob for spec in specs for blob in spec.bottom if blob in arrays}
    unused -= {blob for spec in results for blob in spec.bottom}
    return [spec for spec in results if unused.isdisjoint(spec.top)]
