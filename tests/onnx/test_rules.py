"""Compares each rule with its layer. ``JCAFFE_SEEDS=20`` runs more random nets."""

import os

import numpy as np
import onnx
import pytest

from jcaffe import Net
from jcaffe.onnx import ExportError, export, lookup
from tests.layers.cases import list_built_in_layers
from tests.layers.forks.cases import CASES as FORK_CASES
from tests.layers.test_registry import (
    CASES,
    build_case_net,
    get_case_layer,
    parametrize_cases,
    sample_case_values,
)
from tests.onnx.models import (
    assert_onnx_matches_layer,
    assert_onnx_matches_net,
    export_and_load,
    read_operator_types,
)
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal
from tests.support.random_nets import LAYER_TYPES, generate_graph_sample, generate_layer_sample
from tests.test_cases import get_weights_path, load_case_net, make_sequential_inputs

SEED_COUNT = int(os.environ.get("JCAFFE_SEEDS", "1"))
STOCHASTIC_CASES = [
    c for c in CASES if c.train and get_case_layer(c).type.endswith(("Dropout", "Pooling"))
]
# The random nets cover these layers, which have no settings and whose rules read no size.
SHAPE_INDEPENDENT_CASES = [
    c
    for c in CASES
    if get_case_layer(c).type in LAYER_TYPES and get_case_layer(c).elementwise and "{" not in c.text
]
CASES_WITH_TOPS = [
    c
    for c in CASES
    if c not in (*STOCHASTIC_CASES, *SHAPE_INDEPENDENT_CASES) and get_case_layer(c).tops != 0
]
# In the registry's cases, these layers' weights or other bottoms fix the height and width.
FIXED_SIZE_TYPES = ("Bias", "EuclideanLoss", "InnerProduct")


def test_every_layer_has_tested_rule_or_is_unsupported():
    layers = list_built_in_layers()
    without_rule = {layer.type for layer in layers if not lookup.find_rule(layer)}
    assert without_rule | {"Lambda"} == set(lookup.UNSUPPORTED_REASONS)  # Lambda is unregistered.
    tested = {get_case_layer(case).forward for case in CASES}
    assert [
        layer for layer in layers if lookup.find_rule(layer) and layer.forward not in tested
    ] == []


@parametrize_cases(CASES_WITH_TOPS)
def test_layer_passes_check_at_two_sizes(case, tmp_path):
    net = build_case_net(case)
    (params, _), state, _ = sample_case_values(case, net)
    dynamic_size = (
        max(map(len, net.inputs.values()), default=0) >= 4
        and get_case_layer(case).type not in FIXED_SIZE_TYPES
    )
    report = export(net, params, state, tmp_path / "net.onnx", dynamic_size=dynamic_size)
    if net.inputs:
        largest = max(net.inputs, key=lambda blob: np.prod(net.shapes[blob]))
        first, second = (shapes[largest] for shapes in report.checked)
        assert first[:2] != second[:2]
        assert not dynamic_size or (first[-2] != second[-2] and first[-1] != second[-1])


@parametrize_cases([case for case in FORK_CASES if case not in STOCHASTIC_CASES])
def test_fork_layer_matches_at_fixed_sizes(case, tmp_path):
    net = build_case_net(case)
    (params, inputs), state, _ = sample_case_values(case, net)
    assert_onnx_matches_net(tmp_path, net, params, state, inputs, fixed_batch=True)
    assert (
        "Shape" not in read_operator_types(tmp_path / "net.onnx")
        or get_case_layer(case).splits_program
    )


@parametrize_cases(STOCHASTIC_CASES)
def test_stochastic_layer_is_rejected(case, tmp_path):
    with pytest.raises(ExportError, match=r'layer "it" .* draws random numbers'):
        export(build_case_net(case), {}, {}, tmp_path / "net.onnx")


@pytest.mark.parametrize("kind", [*LAYER_TYPES, *range(4)])
def test_exported_random_net_matches_net(kind, tmp_path):
    for seed in range(SEED_COUNT):
        is_layer = isinstance(kind, str)
        sample = (
            generate_layer_sample(kind, seed, heads=False)
            if is_layer
            else generate_graph_sample(4 * seed + kind)
        )
        net = sample.build_net()
        assert_onnx_matches_net(tmp_path, net, *sample.get_params_and_state(net), sample.inputs)


@pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("batchnorm-factor", [0, 0.5, 0.25, 0.5]),
        ("ave-pool-edge", [3, 6, 8, 4.5]),
        ("lrn-within-channel", [0.16667, 0.13333, 0.21429, 0.09524, 0.06410, 0.09677]),
    ],
)
def test_caffe_specific_semantics_are_preserved(case, expected, tmp_path):
    net = load_case_net(case)
    weights = net.load(get_weights_path(case)) if net.plan.parameter_refs else ({}, {})
    actual = export_and_load(tmp_path, net, *weights)(make_sequential_inputs(net))["y"]
    assert actual.shape == net.shapes["y"]
    np.testing.assert_allclose(actual.ravel(), expected, rtol=0, atol=1e-5)


def test_zero_batch_norm_factor_zeroes_statistics(tmp_path):
    net = load_case_net("batchnorm-factor")
    params, state = net.load(get_weights_path("batchnorm-factor"))
    state["norm"]["factor"] = np.zeros(1)
    actual = export_and_load(tmp_path, net, params, state)(make_sequential_inputs(net))["y"]
    assert_close(actual.ravel() * 1e-5**0.5, np.arange(1, 5))


def test_dynamic_pooling_handles_every_stride_remainder(tmp_path):
    blocks = [
        f"pooling_param {{ pool: {method} {window} }}"
        for method in ("MAX", "AVE")
        for window in (
            "kernel_size: 3 stride: 2",
            "kernel_size: 4 stride: 3 pad: 1",
            "kernel_h: 2 kernel_w: 3 stride: 3 pad_h: 0 pad_w: 2",
            "kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR",
        )
    ]
    layers = [f'type: "Pooling" {block}' for block in blocks]
    layers += [f'type: "SPP" spp_param {{ pyramid_height: 2 pool: {m} }}' for m in ("MAX", "AVE")]
    text = "".join(f'layer {{ bottom: "x" top: "y{i}" {t} }}' for i, t in enumerate(layers))
    net = Net.from_string('input: "x" input_shape { dim: [1, 2, 6, 7] }' + text)
    batches = [{"x": sample_normal(1, 2, size, size + 1) - 2} for size in (5, 6, 7)]
    assert_onnx_matches_net(tmp_path, net, {}, {}, *batches, dynamic_size=True)


@pytest.mark.parametrize(
    ("text", "shapes", "tops"),
    [
        ('"Clip" clip_param { min: 1 max: -1 }', [(2, 3)], 1),
        ('"Convolution" convolution_param { num_output: 2 }', [(2, 3)], 1),
        ('"LRN" lrn_param { local_size: 3 alpha: 0.5 beta: -1 k: 2 }', [(2, 4, 3, 5)], 1),
        ('"Pooling" pooling_param { global_pooling: true }', [(2, 4, 3, 5)], 2),
        (
            '"Interp" interp_param { shrink_factor: 2 zoom_factor: 3 pad_end: -1 }',
            [(2, 1, 6, 9)],
            1,
        ),
        ('"Reorg" reorg_param { stride: 2 reverse: true }', [(2, 8, 3, 5)], 1),
        ('"BN" bn_param { bn_mode: LEARN }', [(2, 4, 3, 5)], 3),
        ('"Slice" slice_param { axis: 0 slice_point: 1 }', [(2, 3)], 2),
        ('"Pooling" pooling_param { kernel_size: 2 stride: 2 }', [(2, 2, 3, 4, 5)], 2),
        (
            '"Pooling" pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }',
            [(2, 1, 4, 5, 6)],
            1,
        ),
        ('"Axpy"', [(2, 4), (2, 4, 3, 5), (2, 4, 3, 5)], 1),
    ],
)
def test_uncommon_settings_match_layer(text, shapes, tops, tmp_path):
    bottoms = [sample_normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_onnx_matches_layer(tmp_path, OneLayer(f"type: {text}", *bottoms, tops=tops))


def test_tie_breaking_matches_caffe(tmp_path):
    ties = np.round(sample_normal(2, 3, 5, 6))
    pool = 'type: "Pooling" pooling_param { kernel_size: 3 stride: 2 pad: 1 }'
    assert_onnx_matches_layer(tmp_path, OneLayer(pool, ties, tops=2))
    for top_k in (1, 3):
        argmax = f'type: "ArgMax" argmax_param {{ axis: 3 top_k: {top_k} }}'
        assert_onnx_matches_layer(tmp_path, OneLayer(argmax, ties))


@pytest.mark.parametrize("layer_type", ["LSTM", "RNN"])
def test_recurrent_layer_uses_scan_only_for_sequence_resets(layer_type, tmp_path):
    initial_states = [sample_normal(1, 2, 3, seed=i) for i in range(1 + (layer_type == "LSTM"))]
    x, cont = sample_normal(4, 2, 5) / 4, np.ones((4, 2), np.float32)
    cont[0, 0] = 0
    text = f'type: "{layer_type}" recurrent_param {{ num_output: 3 expose_hidden: true }}'
    layer = OneLayer(text, x, cont, *initial_states, tops=1 + len(initial_states))
    layer.params = {"it": {k: sample_normal(*v.shape, seed=v.size) for k, v in layer.blobs.items()}}
    restarted = cont * [[1], [1], [0], [1]]
    assert_onnx_matches_layer(
        tmp_path, layer, (x, restarted, *initial_states), (x, cont / 2, *initial_states)
    )

    (if_node,) = (n for n in onnx.load(tmp_path / "net.onnx").graph.node if n.op_type == "If")
    branch_operators = {
        branch.name: [node.op_type for node in branch.g.node] for branch in if_node.attribute
    }
    assert layer_type in branch_operators["else_branch"]
    assert "Scan" in branch_operators["then_branch"]


def test_filter_supports_empty_output(tmp_path):
    net = Net.from_string("""
        input: "x" input_shape { dim: [4, 3, 2] } input: "keep" input_shape { dim: 4 }
        layer { type: "Filter" bottom: ["x", "keep"] top: "some" }
        layer { type: "Flatten" bottom: "some" top: "y" flatten_param { axis: 0 end_axis: 1 } }""")
    batches = [
        {"x": sample_normal(4, 3, 2), "keep": np.array(k)} for k in ([0, -2, 0, 1], [0, 0, 0, 0])
    ]
    assert_onnx_matches_net(tmp_path, net, {}, {}, *batches, fixed_batch=True)


def test_roi_pooling_supports_inverted_and_out_of_bounds_regions(tmp_path):
    corners = np.random.default_rng(0).integers(-8, 30, (200, 4)) / 2
    regions = np.float32(np.column_stack([np.arange(200) % 2, corners]))
    for text in (
        'type: "ROIPooling" roi_pooling_param { pooled_h: 7 pooled_w: 3 spatial_scale: 0.5 }',
        'type: "PSROIPooling" '
        "psroi_pooling_param { output_dim: 1 group_size: 3 spatial_scale: 0.5 }",
    ):
        assert_onnx_matches_layer(tmp_path, OneLayer(text, sample_normal(2, 9, 6, 7), regions))
