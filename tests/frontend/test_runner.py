"""`Runner` returns the same values as `Net.apply`, and compiles few programs."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.errors import NetError
from jcaffe.frontend import Runner, runner
from jcaffe.runtime import cache
from jcaffe.runtime.constant_folding import ConstantFolder
from jcaffe.runtime.dynamic_shapes import bucket_policy
from tests.dnn.saved import SSD
from tests.frontend.programs import count_live_programs
from tests.frontend.random_nets import (
    format_convolution,
    format_inner_product,
    format_input,
    format_layer,
    format_pooling,
    generate_random_net,
    generate_random_weights,
)
from tests.support.compare import assert_close

rng = np.random.default_rng(0)

TRUNK = format_convolution("c", "x", "kernel_size: 3", 16) + format_pooling(
    "p", "c", "kernel_size: 2 stride: 2"
)
PYRAMID = format_input(1, 3, 12, 12) + TRUNK + format_convolution("y", "p", "kernel_size: 3", 32)


def create_runner(text, phase="test"):
    net = Net.from_string(text, phase)
    return Runner(net), generate_random_weights(net, rng)


def assert_matches_reference(run, weights, shape, key=None):
    """Compare one forward pass with that of the unoptimised plan."""
    inputs = {"x": rng.standard_normal(shape, np.float32)}
    expected = run.net.replace(optimise=False).apply(*weights, inputs, key=key)
    assert_close(run(*weights, inputs, key=key), expected, 1e-5)


def list_program_shapes(run):
    return [signature[-1] for signature in run.programs]


def test_a_pyramid_shares_one_program():
    run, weights = create_runner(PYRAMID)
    for size in range(300, 12, -23):
        assert run(*weights, {"x": np.ones((1, 3, size, size + 7))})[0]["y"].shape[2] > 0
    assert_matches_reference(run, weights, (1, 3, 301, 45))
    assert len(run.programs) == 1


def test_batches_share_one_program():
    run, weights = create_runner(
        format_input(1, 3, 24, 24) + TRUNK + format_inner_product("y", "p", 64)
    )
    for n in (40, 1, 7, 300):
        assert len(run(*weights, {"x": np.ones((n, 3, 24, 24))})[0]["y"]) == n
    assert_matches_reference(run, weights, (131, 3, 24, 24))
    assert len(run.programs) == 1


def test_a_detector_compiles_nothing_for_a_new_size():
    run, weights = create_runner(SSD)
    for size in (24, 40):
        run(*weights, {"x": np.ones((1, 3, size, 32))})
    compiled = count_live_programs()
    run(*weights, {"x": np.ones((1, 3, 56, 72))})
    assert count_live_programs() <= compiled
    assert_matches_reference(run, weights, (1, 3, 56, 72))


def test_repeated_shape_is_compiled_exactly(monkeypatch):
    run, weights = create_runner(PYRAMID)

    def is_compiled_after(size, call_count):
        for _ in range(call_count):
            run(*weights, {"x": np.ones((1, 3, size, size))})
        return (1, 3, size, size) in list_program_shapes(run)

    assert is_compiled_after(20, 2)  # The only shape so far.
    assert not is_compiled_after(21, bucket_policy.MIN_REPEAT_COUNT - 1) and is_compiled_after(
        21, 1
    )
    monkeypatch.setattr(bucket_policy, "COMPILE_FLOPS_PER_LAYER", bucket_policy.MIN_TILE_FLOPS)
    results = [is_compiled_after(22, 1) or is_compiled_after(20, 1) is None for _ in range(4)]
    assert not results[0] and results[-1]


@pytest.mark.parametrize(
    "tail",
    [
        format_layer("y", "BatchNorm", ["q"], "batch_norm_param { use_global_stats: false }"),
        format_layer("y", "Dropout", ["q"], "dropout_param { sample_weights_test: true }"),
        format_layer("y", "Softmax", ["q"], "softmax_param { axis: 0 }"),
        format_layer("y", "Softmax", ["q"], "softmax_param { axis: -1 }"),
        format_layer("y", "LRN", ["q"], "lrn_param { norm_region: WITHIN_CHANNEL }"),
        format_layer("y", "Reshape", ["q"], "reshape_param { shape { dim: [1, -1] } }"),
        format_layer("y", "TanH", ["q"]),
    ],
    ids=range(7),
)
def test_padding_sensitive_layers_run_on_unpadded_shapes(tail):
    jcaffe.layer("TanH")(lambda cfg, params, x: x - x.mean())
    text = (
        format_input(1, 3, 12, 12) + format_convolution("q", "x", "kernel_size: 5 stride: 2") + tail
    )
    run, weights = create_runner(text)
    run._get_subgraph(("x",), None).policy.choose_schedule({"x": (1, 3, 12, 12)})
    assert_matches_reference(run, weights, (3, 3, 17, 21), jax.random.key(0))
    assert (3, 3, 17, 21) not in list_program_shapes(run)


def test_multiscale_net_uses_a_bucket_and_rejects_invalid_sizes():
    text = format_input(1, 3, 9, 9) + format_convolution("down", "x", "kernel_size: 3 stride: 2")
    text += format_convolution("up", "down", "kernel_size: 3 stride: 2", 3, "Deconvolution")
    run, weights = create_runner(text + format_layer("y", "Eltwise", ["x", "up"]))
    for size in (9, 11, 13):
        run(*weights, {"x": np.ones((1, 3, size, size))})
    assert_matches_reference(run, weights, (1, 3, 15, 19))
    assert len(run.programs) == 2
    with pytest.raises(NetError, match='"y"'):
        run(*weights, {"x": np.ones((1, 3, 12, 12))})


@pytest.mark.parametrize("seed", range(4))
def test_inferred_shapes_match_a_rebuilt_net(seed):
    text = generate_random_net(np.random.default_rng(seed), local=seed % 2) + format_layer(
        "y", "Flatten", ["s4"]
    )
    for shape in ((5, 4, 99, 101), (1, 4, 70, 83)):
        expected = Net.from_string(text, shapes={"x": shape}).shapes
        assert Runner(Net.from_string(text)).infer_shapes({"x": shape}) == expected


def test_shape_error_names_the_layer():
    run, _ = create_runner(format_input(1, 3, 24, 24) + TRUNK + format_inner_product("y", "p"))
    assert run.infer_shapes({"x": (1, 3, 30, 30)}, ["p"])["p"] == (1, 16, 14, 14)
    for shape, name in (((1, 3, 30, 30), "y"), ((1, 3, 2, 2), "c"), ((1, 2, 24, 24), "c")):
        with pytest.raises(NetError, match=f'layer "{name}"'):
            run.infer_shapes({"x": shape})


def test_changed_weights_are_used_and_refrozen_when_stable(monkeypatch):
    monkeypatch.setattr(runner, "MIN_STABLE_CALLS", 2)
    run, weights = create_runner(
        format_input(2, 3) + format_layer("n", "BatchNorm", "x") + format_inner_product("y", "n")
    )
    assert run(*weights, {"x": np.ones((2, 3))})[1] is weights[1]
    weights, frozen_flags = generate_random_weights(run.net, rng), []
    expected = run.net.apply(*weights, {"x": np.ones((2, 3))})
    for _ in range(3):
        assert_close(run(*weights, {"x": np.ones((2, 3))}), expected, 1e-5)
        frozen_flags.append(any(is_frozen for _, is_frozen, *_ in run.programs))
    assert frozen_flags == [False, False, True]


def test_programs_share_one_copy_of_the_weights():
    run, weights = create_runner(
        format_input(1, 3, 24, 24) + TRUNK + format_inner_product("y", "p", 64)
    )
    inputs, copy_counts = {"x": np.ones((1, 3, 24, 24))}, []
    for outputs in (["y"], ["p", "y"], ["c", "y"]):
        run(*weights, inputs, outputs)
        copy_counts.append(sum(array.size == 64 * 16 * 11 * 11 for array in jax.live_arrays()))
    assert len(run.programs) == 3 and copy_counts[-1] == copy_counts[0] > 0


def test_weights_are_folded_before_a_host_layer(monkeypatch):
    fold_calls, fold_function = [], ConstantFolder.fold_function
    monkeypatch.setattr(
        ConstantFolder, "fold_function", lambda *args: fold_calls.append(1) or fold_function(*args)
    )
    assert_matches_reference(*create_runner(SSD), (1, 3, 24, 32))
    assert fold_calls


def test_an_input_may_change_its_rank():
    run, weights = create_runner(format_input(1, 2, 3, 3) + format_layer("y", "PReLU", "x"))
    slopes = np.asarray(weights[0]["y"]["slope"])
    assert_close(run(*weights, {"x": -np.ones((1, 2))})[0]["y"], -slopes[None])


def test_evicted_programs_are_freed(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    run, weights = create_runner(
        format_input(1, 2) + format_layer("y", "Softmax", "x", "softmax_param { axis: 0 }")
    )
    counts = []
    for n in range(1, 7):
        run(*weights, {"x": np.ones((n, 2))})
        if n in (3, 6):
            counts.append(count_live_programs())
    assert len(run.programs) == 2 and counts[1] <= counts[0]


def test_matmul_precision_is_highest_under_any_default():
    precisions = []
    jcaffe.layer("Spy")(
        lambda cfg, params, x: precisions.append(jax.config.jax_default_matmul_precision) or x
    )
    run, weights = create_runner(format_input(1, 2) + format_layer("y", "Spy", "x"))
    with jax.default_matmul_precision("bfloat16"):
        run(*weights, {"x": np.ones((1, 2))})
        assert (precisions[-1], jax.config.jax_default_matmul_precision) == ("highest", "bfloat16")
