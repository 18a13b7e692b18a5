"""The weight gradient's product, which a CPU computes in chunks of rows."""

import jax
import numpy as np
import pytest

from jcaffe.kernels import dispatch
from jcaffe.kernels.matmul import sum_outer_products
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal


@pytest.mark.parametrize(("row_count", "is_chunked"), [(1200, True), (1031, False), (512, False)])
def test_sum_outer_products_matches_numpy(row_count, is_chunked):
    left, right = sample_normal(row_count, 5), sample_normal(row_count, 3, seed=1)
    with dispatch.force_platform("cpu"):
        lowered = jax.jit(sum_outer_products).lower(left, right)
    assert ("optimization_barrier" in lowered.as_text()) == is_chunked
    assert_close(lowered.compile()(left, right), np.float64(left).T @ right, 1e-5)
