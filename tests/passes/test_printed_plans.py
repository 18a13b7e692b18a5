"""The plan that each pass produces, as `format_plan` prints it."""

import dataclasses
import textwrap

import pytest

import jcaffe
from jcaffe.backends import get_backend
from jcaffe.backends.cpu.materialization import insert_materialization_barriers
from jcaffe.backends.cpu.rematerialization import rematerialize_batch_norm
from jcaffe.graph import format_plan, verify_plan
from jcaffe.passes.fusion import fuse_batch_norm_scale, move_relu_after_pooling
from jcaffe.passes.layout import convert_to_channels_last
from jcaffe.passes.perturbations import add_perturbations
from jcaffe.passes.prune import prune_plan
from jcaffe.passes.total_loss import add_total_loss

FIELDS = {
    "Convolution": "convolution_param { num_output: 3 kernel_size: 1 }",
    "Pooling": "pooling_param { kernel_size: 2 stride: 2 }",
    "InnerProduct": "inner_product_param { num_output: 5 } loss_weight: 2",
}


def build_chain(*types, outputs=None):
    """The pruned plan of these layers in sequence. Its blobs are x, a, b, c and so on."""
    text = 'input: "x" input_shape { dim: [1, 2, 4, 6] }'
    for type, bottom, top in zip(types, "xabcd", "abcde", strict=False):
        fields = FIELDS.get(type, "")
        text += f'layer {{ name: "{top}" type: "{type}" bottom: "{bottom}" top: "{top}" {fields} }}'
    plan = jcaffe.Net.from_string(text, "train").plan
    return prune_plan(plan, {"x"}, outputs or plan.outputs)


def assert_plan(plan, expected):
    verify_plan(plan)
    assert format_plan(plan) == textwrap.dedent(expected).strip()


def test_prune_keeps_the_nodes_between_the_fed_blob_and_the_output():
    assert_plan(
        prune_plan(build_chain("TanH", "ReLU", "Sigmoid"), {"a"}, ["b"]),
        """
        input a: float32[1,2,4,6]
        b: float32[1,2,4,6] = ReLU(a)
        return b
        """,
    )


def test_only_the_first_convolution_is_direct():
    assert_plan(
        build_chain("Convolution", "Convolution"),
        """
        input x: float32[1,2,4,6]
        a: float32[1,3,4,6] = Convolution(x) [direct_forward, direct_backward]
        b: float32[1,3,4,6] = Convolution(a)
        return b
        """,
    )


def test_total_loss_reads_the_weighted_tops():
    assert_plan(
        add_total_loss(build_chain("InnerProduct")),
        """
        input x: float32[1,2,4,6]
        a: float32[1,5] = InnerProduct(x)
        (loss): float32[] = weighted_sum(a)
        return a
        """,
    )


def test_perturbation_adds_an_input_to_the_blob():
    assert_plan(
        add_perturbations(build_chain("TanH", "ReLU"), {"a"}),
        """
        input x: float32[1,2,4,6]
        input a(nudge): float32[1,2,4,6]
        a(bare): float32[1,2,4,6] = TanH(x)
        a: float32[1,2,4,6] = add_perturbation(a(bare), a(nudge))
        b: float32[1,2,4,6] = ReLU(a)
        return b
        """,
    )


def test_scale_is_fused_into_batch_norm():
    plan = fuse_batch_norm_scale(build_chain("BatchNorm", "Scale"))
    assert [ref.name for ref in plan.nodes[0].parameter_refs] == [
        "mean",
        "variance",
        "factor",
        "scale",
    ]
    assert_plan(
        plan,
        """
        input x: float32[1,2,4,6]
        b: float32[1,2,4,6] = BatchNorm(x)
        return b
        """,
    )


def test_fusion_keeps_a_requested_blob():
    plan = build_chain("BatchNorm", "Scale", outputs=["a", "b"])
    assert format_plan(fuse_batch_norm_scale(plan)) == format_plan(plan)


def test_relu_moves_after_max_pooling():
    assert_plan(
        move_relu_after_pooling(build_chain("ReLU", "Pooling")),
        """
        input x: float32[1,2,4,6]
        b': float32[1,2,2,3] = Pooling(x)
        b: float32[1,2,2,3] = ReLU(b')
        return b
        """,
    )


def test_layout_transposes_only_at_the_boundaries():
    assert_plan(
        convert_to_channels_last(build_chain("Pooling", "ReLU", "InnerProduct")),
        """
        input x: float32[1,2,4,6]
        x': float32[1,4,6,2] NHWC = Transpose(x)
        a': float32[1,2,3,2] NHWC = Pooling(x')
        b': float32[1,2,3,2] NHWC = ReLU(a')
        b: float32[1,2,2,3] = Transpose(b')
        c: float32[1,5] = InnerProduct(b)
        return c
        """,
    )


def test_materialization_stores_the_relu_and_not_the_blob_before_it():
    assert_plan(
        insert_materialization_barriers(build_chain("LRN", "ReLU", "Pooling")),
        """
        input x: float32[1,2,4,6]
        a: float32[1,2,4,6] = LRN(x) [materialize_gradients]
        b: float32[1,2,4,6] = ReLU(a) [materialize_tops]
        c: float32[1,2,2,3] = Pooling(b) [materialize_tops, materialize_gradients]
        return c
        """,
    )


def test_materialization_stores_only_a_concat_that_feeds_another():
    assert_plan(
        insert_materialization_barriers(build_chain("Concat", "Concat", "TanH")),
        """
        input x: float32[1,2,4,6]
        a: float32[1,2,4,6] = Concat(x) [materialize_tops, materialize_gradients]
        b: float32[1,2,4,6] = Concat(a)
        c: float32[1,2,4,6] = TanH(b)
        return c
        """,
    )


def test_rematerialization_joins_three_layers():
    assert_plan(
        rematerialize_batch_norm(build_chain("BatchNorm", "ReLU", "Convolution", "TanH")),
        """
        input x: float32[1,2,4,6]
        c: float32[1,3,4,6] = Chain(x)
        d: float32[1,3,4,6] = TanH(c)
        return d
        """,
    )


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_accelerators_get_no_scheduling_hint(platform):
    plan = build_chain("BatchNorm", "ReLU", "Convolution", "Pooling")
    on_cpu, on_accelerator = (
        format_plan(get_backend(platform=name).apply_passes(plan)) for name in ("cpu", platform)
    )
    assert all(word in on_cpu and word not in on_accelerator for word in ("Chain", "materialize"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda plan: {"nodes": plan.nodes[::-1]}, 'reads "a\'" before it is written'),
        (lambda plan: {"nodes": plan.nodes + plan.nodes[-1:]}, 'writes "a" a second time'),
        (lambda plan: {"nodes": plan.nodes[:-1]}, '"a" is undefined'),
        (lambda plan: {"outputs": ("a'",)}, "is not in Caffe's layout"),
        (lambda plan: {"values": {"x": plan.values["x"]}}, "which has no value"),
        (lambda plan: {"values": {**plan.values, "a'": plan.values["a"]}}, "channel_axis=-1"),
    ],
)
def test_verifier_rejects_a_corrupt_plan(corrupt, message):
    plan = convert_to_channels_last(build_chain("Pooling"))
    with pytest.raises(jcaffe.Error, match=message):
        verify_plan(dataclasses.replace(plan, **corrupt(plan)))
