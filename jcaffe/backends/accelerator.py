"""The backend for GPUs and TPUs, whose compilers schedule memory well without hints."""

from jcaffe.backends.base import Backend
from jcaffe.passes.fusion import fuse_batch_norm_scale, move_relu_after_pooling
from jcaffe.passes.layout import convert_to_channels_last


def create_backend(platform: str) -> Backend:
    """The backend for "cuda", "rocm" or "tpu"."""
    passes = (fuse_batch_norm_scale, move_relu_after_pooling, convert_to_channels_last)
    return Backend(
        platform,
        training_passes=passes,
        inference_passes=passes,
        relative_throughput=30,
        max_grouped_net_size=2**24,
    )
