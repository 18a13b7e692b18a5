"""The settings under which a layer's forward and backward are traced."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jcaffe.kernels import dispatch


class Arithmetic(NamedTuple):
    """JAX traces a backward after the net's call has returned, so each call stores these.

    Attributes:
        precision: For `jax.default_matmul_precision`. An accelerator's default is below
            float32, and would not reproduce Caffe's results.
        tuned: False selects XLA's own operators in place of the tuned kernels.
    """

    precision: str = "highest"
    tuned: bool = True

    @contextlib.contextmanager
    def apply(self) -> Iterator[None]:
        """Apply the settings for the duration of the context."""
        kernels = contextlib.nullcontext() if self.tuned else dispatch.force_platform(dispatch.XLA)
        with kernels, jax.default_matmul_precision(self.precision):
            yield
