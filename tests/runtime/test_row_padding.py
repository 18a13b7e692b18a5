"""In a trace, layers after a Filter compute the same values as on the selected rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe import Net, Solver
from jcaffe.errors import NetError
from jcaffe.registry import Padding
from jcaffe.runtime.dynamic_shapes import row_padding
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal

KEEP = np.float32([0, 1, 0, 2, 1])
BATCH = {
    "x": sample_normal(5, 3),
    "z": sample_normal(5, 3, seed=1),
    "label": np.float32([7, 2, 7, 0, 1]),
}
SELECTED = {name: value[KEEP != 0] for name, value in BATCH.items()}


def define_layer(type, bottoms, top, fields=""):
    return (
        f'layer {{ name: "{top}" type: "{type}" bottom: {bottoms.split()} top: "{top}" {fields} }}'
    )


def define_inputs(row_count=5):
    shapes = {"x": [row_count, 3], "z": [row_count, 3], "label": [row_count], "keep": [row_count]}
    return "".join(f'input: "{k}" input_shape {{ dim: {v} }} ' for k, v in shapes.items())


FILTERS = """
    layer { type: "Filter" bottom: ["x", "z", "keep"] top: ["a", "b"] }
    layer { type: "Filter" bottom: ["label", "keep"] top: "c" }"""
COPIES = "".join(define_layer("Split", *pair) for pair in (("x", "a"), ("z", "b"), ("label", "c")))
COPIES += 'layer { type: "Silence" bottom: "keep" }'
DENSE = """inner_product_param {
    num_output: 3 weight_filler { type: "xavier" } bias_filler { value: 1 } }"""


def compare_with_selected_rows(*layers, axis=0):
    """Check outputs, state and gradients against a net with no Filter."""
    net = Net.from_string(define_inputs() + FILTERS + "".join(layers), "train")
    reference = Net.from_string(define_inputs(3) + COPIES + "".join(layers), "train")
    params, state = net.init(jax.random.key(0))

    def differentiate(net, inputs):
        def compute_loss(params, x):
            return net.loss(params, state, inputs | {"x": x})

        return jax.value_and_grad(compute_loss, (0, 1), has_aux=True)(params, inputs["x"])

    run = jax.jit(differentiate, static_argnums=0)
    (loss, (outputs, new_state)), (grads, dx) = jax.device_get(run(net, BATCH | {"keep": KEEP}))
    expected = run(reference, SELECTED | {"keep": np.ones(3)})
    for name, y in outputs.items():
        if y.shape != (shape := expected[0][1][0][name].shape):
            outputs[name], padded = np.split(y, [shape[axis]], axis)
            assert not padded.any()
    assert_close(((loss, (outputs, new_state)), (grads, dx[KEEP != 0])), expected, 1e-5)
    assert not dx[KEEP == 0].any()
    return net


@pytest.fixture
def no_branches(monkeypatch):
    monkeypatch.setattr(row_padding, "MAX_BRANCHES", 0)


def test_losses_and_accuracy_ignore_the_padding(no_branches):
    modes = ("FULL", "VALID", "BATCH_SIZE", "NONE")
    net = compare_with_selected_rows(
        define_layer("InnerProduct", "a", "h", DENSE),
        define_layer("Softmax", "h", "p"),
        define_layer("Sigmoid", "b", "t"),
        *(
            define_layer(
                "SoftmaxWithLoss",
                "h c",
                mode,
                f"loss_param {{ normalization: {mode} ignore_label: 2 }}",
            )
            for mode in modes
        ),
        define_layer("SigmoidCrossEntropyLoss", "h t", "sigmoid"),
        define_layer("EuclideanLoss", "h b", "euclidean"),
        define_layer("SmoothL1Loss", "h b", "smooth"),
        define_layer("ContrastiveLoss", "h b c", "contrastive"),
        define_layer("HingeLoss", "h c", "hinge"),
        define_layer("MultinomialLogisticLoss", "p c", "multinomial"),
        define_layer("Accuracy", "h c", "accuracy", "accuracy_param { top_k: 2 }"),
    )
    assert not net.on_host


def test_a_singularity_at_zero_reaches_no_gradient(no_branches):
    compare_with_selected_rows(
        define_layer("Scale", "a", "h"),
        define_layer("Eltwise", "h b", "sum"),
        define_layer("AbsVal", "sum", "size"),
        define_layer("Log", "size", "log", "loss_weight: 1"),
        define_layer("Concat", "c c", "twice", "concat_param { axis: 0 }"),
        define_layer("Reshape", "log", "flat", "reshape_param { shape { dim: -1 } }"),
    )


def test_batch_norm_takes_the_statistics_of_the_valid_rows(no_branches):
    compare_with_selected_rows(
        define_layer("BatchNorm", "a", "h"),
        define_layer("Scale", "h", "scaled"),
        define_layer("EuclideanLoss", "scaled b", "loss"),
        define_layer("Reduction", "c", "mean", "reduction_param { operation: MEAN }"),
    )


def test_a_layer_that_declares_nothing_runs_on_the_valid_rows():
    jcaffe.layer("Differences")(lambda cfg, params, x: jnp.diff(x[::-1], axis=0) / len(x))
    compare_with_selected_rows(
        define_layer("Differences", "a", "h", "loss_weight: 1"),
        'layer { type: "Silence" bottom: ["b", "c"] }',
    )


def test_row_mixing_layer_rejects_capacity_above_max_branches(no_branches):
    across_rows = define_layer("Softmax", "a", "p", "softmax_param { axis: 0 }")
    net = Net.from_string(define_inputs() + FILTERS + across_rows)
    with pytest.raises(NetError, match=r'"p".*padded rows.*row_mask.*eagerly'):
        jax.jit(net.apply)({}, {}, BATCH | {"keep": KEEP})


def test_bottoms_with_different_row_counts_give_nan():
    text = FILTERS.replace('"label", "keep"', '"label", "label"')
    net = Net.from_string(define_inputs() + text + define_layer("HingeLoss", "a c", "loss"))
    inputs = BATCH | {"keep": KEEP, "label": np.float32([1, 1, 0, 0, 0])}
    assert np.isnan(jax.jit(net.loss)({}, {}, inputs)[0])


def test_a_users_layer_declares_its_padding_and_takes_a_row_mask(no_branches):
    @jcaffe.layer("Positive")
    def positive(cfg, params, x):
        return x[jnp.flatnonzero(x > 0, size=len(x))]

    positive.def_padding(lambda cfg, x, y: Padding((x > 0).sum(), value=-7))
    jcaffe.layer("Mean")(lambda cfg, params, x, *, row_mask=None: x.mean(where=row_mask))
    layers = define_layer("Positive", "label", "y") + define_layer("Mean", "y", "mean")
    net = Net.from_string(define_inputs() + layers)

    def run_net(x):
        return net.apply({}, {}, {"label": x}, outputs=["y", "mean"])[0]

    x = np.float32([[-1, 2, 0, 4, -5], [3, 0, 0, 0, 0]])
    assert_close(run_net(x[0]), {"y": np.array([2, 4]), "mean": 3}, 0)
    expected = np.array([[2, 4, -7, -7, -7], [3, -7, -7, -7, -7]])
    assert_close(jax.vmap(run_net)(x), {"y": expected, "mean": np.array([3, 3])}, 0)


def test_a_solver_compiles_the_step_unless_an_output_would_be_padded():
    def create_solver(text):
        return Solver.from_string(
            f'net_param {{ {text} }} base_lr: 0.1 lr_policy: "fixed" random_seed: 1'
        )

    layers = define_layer("InnerProduct", "a", "h", DENSE) + define_layer(
        "HingeLoss", "h c", "loss"
    )
    eager = create_solver(define_inputs() + FILTERS + layers)  # "b" is an output.
    compiled = create_solver(
        define_inputs() + FILTERS + layers + 'layer { type: "Silence" bottom: "b" }'
    )
    assert compiled.stepper.is_fused
    expected, metrics = eager.step(eager.init(), BATCH | {"keep": KEEP})
    assert_close(metrics["outputs"]["b"], SELECTED["z"], 0)
    batches = jax.tree.map(lambda x: x[None], BATCH | {"keep": KEEP})
    assert_close(jax.lax.scan(compiled.step, compiled.init(), batches)[0].params, expected.params)


def test_solver_trains_rows_that_a_reshape_moves_to_another_axis():
    row_count = row_padding.MAX_BRANCHES  # Flattened, there are too many counts to compile for.
    flatten = "reshape_param { shape { dim: [1, -1] } }"
    text = define_inputs(row_count) + FILTERS + 'layer { type: "Silence" bottom: "c" }'
    text += define_layer("Reshape", "a", "u", flatten) + define_layer("Reshape", "b", "v", flatten)
    text += define_layer("EuclideanLoss", "u v", "loss")
    solver = Solver.from_string(f'net_param {{ {text} }} base_lr: 0.1 lr_policy: "fixed"')
    x, keep = sample_normal(row_count, 3), np.arange(row_count) % 2
    batch = {"x": x, "z": 0 * x, "label": keep, "keep": keep}
    assert_close(solver.step(solver.init(), batch)[1]["loss"], (x[keep != 0] ** 2).sum() / 2)
