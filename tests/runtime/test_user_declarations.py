"""A user's layer gets each fast path by declaring it, and computes the same values there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.backends.cpu import batch_chunking
from jcaffe.backends.cpu.rematerialization import rematerialize_batch_norm
from jcaffe.frontend import Runner
from jcaffe.graph.axis_analysis import find_mixed_axes
from jcaffe.kernels.cpu import scheduling
from jcaffe.passes.layout import convert_to_channels_last
from jcaffe.passes.perturbations import add_perturbations
from jcaffe.passes.prune import prune_plan
from jcaffe.registry import Window, WindowRule
from jcaffe.runtime.compiler import compile_plan
from jcaffe.runtime.dynamic_shapes.input_padding import PaddedPlan
from jcaffe.runtime.dynamic_shapes.numpy_interpreter import interpret_plan
from jcaffe.runtime.dynamic_shapes.tiling import TileSchedule
from jcaffe.runtime.partition import partition_plan
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal

INPUT = 'input: "x" input_shape { dim: [6, 3, 10, 12] } '


def erode(x, xp=np):
    """The minimum of each 3 x 3 window, with a stride of 2."""
    x = xp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.inf)
    height, width = (size - 2 for size in x.shape[2:])
    slices = [x[:, :, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(3, 3)]
    return xp.stack(slices).min(axis=0)


def build_erosion_net():
    layer = jcaffe.layer("Erode")(lambda cfg, params, x: erode(x, jnp))
    layer.def_mixed_axes(lambda cfg, x: (2, 3))
    window = Window((3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1))
    layer.def_window(lambda cfg, size: WindowRule(window, fill=np.inf))
    jcaffe.layer("Cube", elementwise=True)(lambda cfg, params, x: x**3)
    return Net.from_string(
        INPUT + 'layer { type: "Cube" bottom: "x" top: "cube" }'
        'layer { type: "Erode" bottom: "cube" top: "y" }'
    )


def prune_to_outputs(net):
    return prune_plan(net.plan, (), net.plan.outputs)


@pytest.mark.parametrize("size", [(1, 11, 13), (3, 37, 42)], ids=["padded", "tiled"])
def test_a_windowed_layer_runs_in_a_bucket(size):
    net = build_erosion_net()
    padded_plan = PaddedPlan(prune_to_outputs(net), spatial=True)
    assert padded_plan.is_local and not padded_plan.suffix.nodes
    program, x = compile_plan(padded_plan.prefix, net.mode), sample_normal(size[0], 3, *size[1:])
    schedule = TileSchedule(padded_plan, size, (2, 16, 16))
    actual = schedule.run_tiles(lambda tile: program({}, {}, tile, None).blobs, {"x": x})
    assert_close(actual["y"], erode(x**3), 1e-6)


def test_a_layer_with_independent_items_runs_on_batch_chunks(monkeypatch):
    for module in (scheduling, batch_chunking):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 200)
    net, x = build_erosion_net(), sample_normal(6, 3, 10, 12)
    inputs = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    assert batch_chunking.choose_batch_chunks(prune_to_outputs(net), inputs) == (2, 1)
    assert_close(Runner(net)({}, {}, {"x": x})[0]["y"], erode(x**3), 1e-6)


def test_regions_are_padded_for_a_layer_that_pools_them():
    @jcaffe.layer("PickPixel", bottoms=2, labels=(1,), pools_regions=True)
    def pick_pixel(cfg, params, xs):
        items, rows, columns = xs[1].astype(int).T
        return xs[0][items, :, rows, columns]

    jcaffe.layer("SumRow", mixed_axes=lambda cfg, x: (-1,))(lambda cfg, params, x: x.sum(1))
    net = Net.from_string(
        INPUT + 'input: "rois" input_shape { dim: [1, 3] }'
        'layer { type: "PickPixel" bottom: ["x", "rois"] top: "pixels" }'
        'layer { type: "SumRow" bottom: "pixels" top: "y" }'
    )
    assert "y" in partition_plan(prune_to_outputs(net), pad_regions=True)[-1].rows
    runner, x, program_counts = Runner(net), sample_normal(6, 3, 10, 12), set()
    for row_count in (4, 7, 9):
        rois = np.random.default_rng(row_count).integers(0, 6, (row_count, 3))
        actual = runner({}, {}, {"x": x, "rois": rois})[0]["y"]
        assert_close(actual, x[rois[:, 0], :, rois[:, 1], rois[:, 2]].sum(1), 1e-6)
        program_counts.add(len(list(runner.programs)))
    assert len(program_counts) == 1


def test_a_numpy_forward_runs_uncompiled():
    layer = jcaffe.layer("Sort")(lambda cfg, params, x: jnp.sort(x))
    layer.def_numpy_forward(lambda cfg, params, x: np.sort(x))
    net, x = (
        Net.from_string(INPUT + 'layer { type: "Sort" bottom: "x" top: "y" }'),
        sample_normal(2, 5),
    )
    assert_close(interpret_plan(prune_to_outputs(net), {"x": x})["y"], np.sort(x), 0)


@pytest.mark.parametrize("type_name", ["Convolution", "Pooling", "Softmax", "ROIPooling", "ReLU"])
def test_a_replacement_of_a_built_in_type_inherits_no_declaration(type_name):
    jcaffe.layer(type_name)(lambda cfg, params, x: x - x.mean())
    net = Net.from_string(INPUT + f'layer {{ type: "{type_name}" bottom: "x" top: "y" }}')
    plan = prune_to_outputs(net)
    assert not PaddedPlan(plan, spatial=False).prefix.nodes
    assert plan.nodes[0].call.find_window((10, 12)) is None
    assert interpret_plan(plan, {"x": sample_normal(6, 3, 10, 12)}) is None
    assert not any(partition.rows for partition in partition_plan(plan, pad_regions=True))


def test_an_elementwise_layer_with_parameters_is_not_padded():
    layer = jcaffe.layer("Gain", elementwise=True, params="gain")(lambda cfg, p, x: x * p["gain"])
    layer.def_init(lambda cfg, key, x: {"gain": jnp.ones(x.shape[1:])})
    net = Net.from_string(INPUT + 'layer { type: "Gain" bottom: "x" top: "y" }')
    assert not PaddedPlan(prune_to_outputs(net), spatial=True).prefix.nodes


@pytest.mark.parametrize(("phase", "expected"), [("test", {1, 2, 3}), ("train", None)])
def test_merged_and_added_nodes_declare_their_mixed_axes(phase, expected):
    text = """
        layer { type: "BatchNorm" bottom: "x" top: "a" }
        layer { type: "ReLU" bottom: "a" top: "b" }
        layer { type: "Convolution" bottom: "b" top: "y"
                convolution_param { num_output: 2 kernel_size: 3 } }"""
    plan = add_perturbations(prune_to_outputs(Net.from_string(INPUT + text, phase)), ["y"])
    plan = convert_to_channels_last(rematerialize_batch_norm(plan))
    actual = {node.layer.type: find_mixed_axes(plan, node) for node in plan.nodes}
    assert actual == {"Chain": expected, "add_perturbation": set()}
