"""Padded and tiled execution matches the unoptimised plan."""

import numpy as np
import pytest

from jcaffe import Net
from jcaffe.passes.prune import prune_plan
from jcaffe.runtime.compiler import compile_plan
from jcaffe.runtime.dynamic_shapes.input_padding import PaddedPlan
from jcaffe.runtime.dynamic_shapes.tiling import TileSchedule, compute_tile_overlap
from tests.frontend.random_nets import generate_random_net, generate_random_weights
from tests.support.compare import assert_close


@pytest.mark.parametrize("seed", range(8))
def test_random_nets_at_random_sizes(seed):
    rng, local = np.random.default_rng(seed), seed % 2 == 0
    net = Net.from_string(generate_random_net(rng, local), optimise=False)
    params, state = generate_random_weights(net, rng)
    outputs = ("s2", "s4")
    padded_plan = PaddedPlan(prune_plan(net.plan, ["x"], outputs), spatial=True)
    assert padded_plan.is_local == local and not padded_plan.suffix.nodes
    program = compile_plan(padded_plan.prefix, net.mode)
    length = compute_tile_overlap(padded_plan) + 40 if local else 96
    bucket = (2, length, length + 3)

    for _ in range(2):
        n, *size = rng.integers((1, 40, 40), (4, *[3 * length if local else length] * 2)).tolist()
        x = rng.standard_normal((n, 4, *size), np.float32)
        schedule = TileSchedule(padded_plan, (n, *size), bucket)
        actual = schedule.run_tiles(lambda tile: program(params, state, tile, None).blobs, {"x": x})
        assert_close(actual, net.apply(params, state, {"x": x}, outputs=outputs)[0], 1e-5)
