"""The CPU backend, which adds memory scheduling to the common passes."""

import functools

from jcaffe.backends.base import Backend
from jcaffe.backends.cpu.batch_chunking import choose_batch_chunks
from jcaffe.backends.cpu.materialization import insert_materialization_barriers
from jcaffe.backends.cpu.rematerialization import rematerialize_batch_norm
from jcaffe.backends.cpu.update_ordering import order_updates
from jcaffe.backends.cpu.workspace import Workspace
from jcaffe.passes.fusion import fuse_batch_norm_scale, move_relu_after_pooling
from jcaffe.passes.layout import convert_to_channels_last

_COMMON_PASSES = (fuse_batch_norm_scale, move_relu_after_pooling, convert_to_channels_last)

BACKEND = Backend(
    "cpu",
    training_passes=(*_COMMON_PASSES, insert_materialization_barriers, rematerialize_batch_norm),
    inference_passes=(
        *_COMMON_PASSES,
        functools.partial(insert_materialization_barriers, is_inference=True),
    ),
    # XLA's own loops use 256-bit vectors by default.
    compiler_options={"xla_cpu_prefer_vector_width": 512},
    # A multi-step loop takes 20% longer to compile, and speeds up only the shortest steps.
    max_grouped_net_size=2**17,
    create_step_jit=lambda plan: Workspace(plan).jit,
    order_updates=order_updates,
    choose_batch_chunks=choose_batch_chunks,
)
