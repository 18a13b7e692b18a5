"""Each mistake in a layer's definition raises one error that names it."""

import jax
import jax.numpy as jnp
import pytest

import jcaffe
from jcaffe.errors import NetError

TEXT = """input: "x" input_shape { dim: [2, 3] }
    layer { name: "l" type: "Mistake" bottom: "x" top: "y" }"""


def return_bottom(cfg, params, x):
    return x


def init_tree(cfg, key, x):
    return {"mlp": {"w": jnp.ones(3)}}


STATEFUL = {"state": "mlp", "init": init_tree}
MISTAKES = [
    (lambda params, cfg, x: x, {}, r"must take \(cfg, params, x\), not \(params, cfg, x\)"),
    (lambda cfg, params, x, *, rng: x, {}, r'unknown argument "rng".* may name key, state'),
    (lambda cfg, params, x: None, {}, "must return one array, .* not None"),
    (lambda cfg, params, x: {"y": x}, {}, "must return one array, .* not a dict"),
    (lambda cfg, params, x: x * cfg.scale, {}, "declares no config="),
    (lambda cfg, params, x: x * params["w"], {}, "KeyError: 'w'. The layer has no def_init"),
    (lambda cfg, params, x: params["mlp"]["b"], {"init": init_tree}, r"'b'.*\['mlp/w'\]"),
    (return_bottom, {"params": "w"}, "has no def_init"),
    (return_bottom, {"residuals": True}, r"must return \(y, residuals\), not an array"),
    (lambda cfg, params, x, *, state: x, STATEFUL, r"must return \(y, state\), not an array"),
    (lambda cfg, params, x: (x, {}), STATEFUL, "must take the keyword state"),
    (lambda cfg, params, x, *, state: (x, {"mlp": x}), STATEFUL, 'no state "mlp/w"'),
    (lambda cfg, params, x, *, state: (x, {"mlp": {"w": x}}), STATEFUL, r"\(2, 3\) for state"),
    (lambda cfg, params, x, *, state: (x, {"n": 1}), {}, '"n", which init did not make'),
    (return_bottom, {"init": lambda key, x: {}}, r"def_init function must take \(cfg, key, x\)"),
    (return_bottom, {"init": lambda cfg, key, x: None}, "init must return a dict .* not None"),
    (return_bottom, {"init": lambda cfg, key, x: {"w": x.mean()}}, "only a shape and a dtype"),
    (return_bottom, {"init": lambda cfg, key, x: {"f": [jnp.sin]}}, 'real numbers for "f/0"'),
    (return_bottom, {"init": lambda cfg, key, x: {"k": key}}, 'real numbers for "k", not key'),
    (return_bottom, {"init": lambda cfg, key, x: {"a/b": 1.0, "a": {"b": 1.0}}}, "one path"),
    (return_bottom, {"init": init_tree, "params": "w"}, '"mlp", which Mistake does not declare'),
    (return_bottom, {"shapes": lambda cfg, x: x.shape}, "one shape for each top"),
    (return_bottom, {"backward": lambda cfg, params, x, dy: dy}, r"\(cfg, params, x, y, dy\)"),
]


@pytest.mark.parametrize(("forward", "declared", "message"), MISTAKES)
def test_mistake_is_reported_when_the_net_is_built(forward, declared, message):
    jcaffe.layer("Mistake", **declared)(forward)
    with pytest.raises(NetError, match=f'layer "l" .*{message}'):
        jcaffe.Net.from_string(TEXT)


@pytest.mark.parametrize(
    ("dparams", "message"),
    [
        ({"w": jnp.ones(3)}, 'no gradient for the parameter "mlp/w"'),
        ({"mlp": {"w": jnp.ones(2)}}, r'shape \(2,\) for "mlp/w", not \(3,\)'),
    ],
)
def test_mismatched_gradient_tree_is_named(dparams, message):
    layer = jcaffe.layer("Mistake", init=init_tree)(return_bottom)
    layer.def_backward(lambda cfg, params, x, y, dy: (dparams, dy))
    net = jcaffe.Net.from_string(TEXT)
    params, state = net.init(jax.random.key(0))
    with pytest.raises(NetError, match=message):
        jax.grad(lambda p: net.apply(p, state, {"x": jnp.ones((2, 3))})[0]["y"].sum())(params)


def test_nnx_mistakes_are_named():
    from flax import nnx

    from jcaffe.nnx import Module, layer

    with pytest.raises(TypeError, match="needs a type name"):
        layer(return_bottom)
    with pytest.raises(TypeError, match="not the class Linear"):
        layer("Mistake")(nnx.Linear)
    layer("Mistake")(lambda cfg, x, rngs: None)
    with pytest.raises(NetError, match="but it returned None"):
        jcaffe.Net.from_string(TEXT)
    layer("Mistake")(lambda cfg, x, rngs: nnx.Linear(3, 1, rngs=rngs))
    with pytest.raises(NetError, match="by keyword"):
        Module(jcaffe.Net.from_string(TEXT), nnx.Rngs(0))
