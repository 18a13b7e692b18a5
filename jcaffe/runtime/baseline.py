"""The baseline program, which runs a deep net's first passes because it is quick to compile.

It has XLA's own operators and unoptimised machine code. On a CPU, the tuned program takes longer to
trace and compile than the baseline takes to compile and run, so a short script never needs it.
"""

import dataclasses
import math
from collections.abc import Mapping

from jcaffe.backends import PLAIN, get_backend
from jcaffe.graph.ir import Plan, Shape
from jcaffe.passes.fusion import fuse_batch_norm_scale
from jcaffe.passes.layout import convert_to_channels_last
from jcaffe.runtime.compiler import Program
from jcaffe.runtime.options import ExecutionOptions

MAX_CALL_COUNT = 2  # A script that makes a further call probably has a loop.
MIN_CONVOLUTION_COUNT = 10  # With fewer, the tuned program is quick to compile too.
MAX_BLOB_ELEMENTS = 2**26  # In all the blobs together. This admits one image of ResNet-50.

_BACKEND = dataclasses.replace(
    PLAIN,
    inference_passes=(fuse_batch_norm_scale, convert_to_channels_last),
    compiler_options={"xla_backend_optimization_level": 0},
)


def should_use_baseline(plan: Plan, shapes: Mapping[str, Shape]) -> bool:
    """Whether the first calls of a pruned plan, on inputs of ``shapes``, should use it."""
    convolutions = [node for node in plan.nodes if node.layer.window and node.parameter_refs]
    # XLA's convolution may round equal windows differently, which would change a mask or an index.
    needs_ties = any(
        node.call.direct_forward > node.call.direct_backward
        or (node.layer.window and len(node.bottoms) < len(node.tops))
        for node in plan.nodes
    )
    if (
        len(convolutions) < MIN_CONVOLUTION_COUNT
        or needs_ties
        or get_backend().platform != "cpu"
        or any(node.layer.pools_regions for node in plan.nodes)
    ):
        return False
    built_size = sum(math.prod(plan.shapes[blob]) for blob in shapes)
    blob_size = sum(math.prod(plan.shapes[top]) for node in plan.nodes for top in node.tops)
    return blob_size * sum(map(math.prod, shapes.values())) <= MAX_BLOB_ELEMENTS * built_size


def compile_baseline(plan: Plan, mode: ExecutionOptions) -> Program:
    """Like `compile_plan`, for forward passes outside any transformation."""
    mode = dataclasses.replace(mode, use_custom_backward=False, optimise=False)
    plan = _BACKEND.apply_passes(plan, is_inference=True)
    return Program(plan, mode, _BACKEND, None, _BACKEND.compiler_options)
