"""A plausible mistake in a call raises one short error that names it."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.nnx import Module
from jcaffe.testing import check_layer, check_net

pytestmark = pytest.mark.fast

TEXT = """
    input: "x" input_shape { dim: [2, 3, 4, 5] } input: "label" input_shape { dim: 2 }
    layer { name: "bn" type: "BatchNorm" bottom: "x" top: "h" }
    layer { name: "drop" type: "Dropout" bottom: "h" top: "h" }
    layer { name: "fc" type: "InnerProduct" bottom: "h" top: "y"
            inner_product_param { num_output: 3 } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }"""

# Each row is an expression, and a regular expression that its error must match.
NET_MISTAKES = [
    ("Net('net.prototxt')", "use Net.from_prototxt"),
    ("Net(top)", "Net.from_layers.*not a Top"),
    ("Net.from_string('deploy.prototxt')", "is a path.*from_prototxt"),
    ("Net.from_string(path)", "is a path.*from_prototxt"),
    ("Net.from_string(TEXT.encode())", "text must be a str"),
    ("Net.from_prototxt(TEXT)", "is prototxt text.*from_string"),
    ("Net.from_prototxt(path)", "No such file"),
    ("Net.from_prototxt(net)", "path must be a str or a Path, not a Net"),
    ("Net.from_string(TEXT, 'eval')", 'phase must be "train" or "test"'),
    ("Net.from_string(TEXT, 'w.caffemodel')", "phase must be .* not 'w.caffemodel'"),
    ("net.replace(shapes=(8, 3, 4, 5))", "shapes must be a dict"),
    ("net.replace(shapes={'x': (None, 3, 4, 5)})", "must be integers"),
    ("net.replace(shapes={'data': (8, 3, 4, 5)})", '"data", which is not an input'),
    ("net.replace(weights=params)", "weights must be a weights file"),
    ("net.replace(weights=(params, state))", "holds no params"),
    ("net.replace(engines='cudnn')", "engines must be a dict"),
    ("net.replace(train='eval')", "train must be True, False or None"),
    ("net.replace(backward=True)", 'backward must be "hand" or "auto"'),
    ("net.init(0)", r"key must be a JAX key such as jax.random.key\(0\), not 0"),
    ("net.init(np.random.default_rng())", "not a Generator"),
    ("net.init({'params': key})", "key must be a JAX key.*not a dict"),
    ("net.init(jax.random.split(key))", r"one JAX key, not keys of shape \(2,\)"),
    ("net.init(key, x)", "no example input is needed"),
    ("net.init(key, 'float')", "enable_x64"),
    ("net.apply(params, inputs)", "state or inputs is missing"),
    ("net.loss(params, inputs)", "state or inputs is missing"),
    ("net.apply((params, state), inputs)", "state or inputs is missing"),
    ("net.apply((params, state), {}, inputs)", "but params is a tuple"),
    ("net.apply(params, None, inputs)", "but state is None"),
    ("net.apply(params, {}, inputs)", r'state has no \["bn"\]'),
    ("net.apply(state, params, inputs)", "params and state are swapped"),
    ("net.apply(inputs, params, state)", 'params contains the input "'),
    ("net.apply(params, inputs, state)", 'state contains the input "'),
    ("net.apply({'params': params}, state, inputs)", r'pass params\["params"\]'),
    ("net.apply({'fc': x}, state, inputs)", r'params\["fc"\] must .* not an array'),
    ("net.apply({'fc': {'kernel': x}}, state, inputs)", r'no \["fc"\]\["weight"\]'),
    ("net.apply(jax.tree.map(jnp.transpose, params), state, inputs)", r"needs the shape \(3, 60"),
    ("net.apply(params, state, x)", r"inputs must be a dict.*\['x', 'label'\].*an array"),
    ("net.apply(params, state, [x, label])", "inputs must be a dict.*not a list"),
    ("net.apply(params, state, {top: x})", "inputs must name blobs by str, not by a Top"),
    ("net.apply(params, state, {'image': x})", 'no blob "image"'),
    ("net.apply(params, state, {'x': x})", 'inputs has no "label"'),
    ("net.apply(params, state, inputs | {'x': x[0]})", "needs 4 axes"),
    ("net.apply(params, state, inputs | {'x': x.transpose(0, 2, 3, 1)})", "looks like NHWC"),
    ("net.apply(params, state, inputs | {'x': np.ones((2, 7, 7, 3))})", "looks like NHWC"),
    ("net.apply(params, state, inputs | {'label': np.eye(2, 3)})", '"loss".*label'),
    ("net.apply(params, state, inputs, train=True)", '"drop".*pass key='),
    ("net.apply(params, state, inputs, train=True, key=0)", "key must be a JAX key"),
    ("net.apply(params, state, inputs, key=jax.random.split(jax.random.PRNGKey(0)))", r"\(2, 2\)"),
    ("jax.jit(net.apply)(params, state, inputs, train=False)", 'static_argnames="train"'),
    ("jax.jit(net.loss)(state, params, inputs)", "params and state are swapped"),
    ("net.apply(params, state, inputs, outputs=[top])", "outputs must name blobs by str"),
    ("net.apply(params, state, inputs, outputs=-1)", "outputs must be a list of blob names"),
    ("net.apply(params, state, inputs, outputs=['fc'])", 'no blob "fc"'),
    ("net.apply(params, state, inputs, nudges=x)", "nudges must be a dict"),
    ("net.predictor(state, params)", "params and state are swapped"),
    ("net.predictor(params, state)(x)", "inputs must be a dict"),
    ("net.save(params, state, path)", "the first argument, path, must be"),
    ("net.save(path, (params, state), {})", "but params is a tuple"),
    ("net.load(params)", "path must be a str or a Path, not a dict"),
    ("net.load(path, partial=params)", r"partial must be True or \(params, state\)"),
    ("net.replace(optimise='no')", "optimise must be True or False"),
    ("net.apply(jax.tree.map(lambda a: a.tolist(), params), state, inputs)", "not a list"),
    ("net.apply(params, state, inputs, nudges={'y': None})", 'nudge of "y" must be an array'),
    ("net(x)", "use net.apply"),
    ("net.top(0)", 'no blob "0"'),
]
SOLVER_MISTAKES = [
    ("Solver('solver.prototxt')", "use Solver.from_prototxt"),
    ("Solver(net.definition)", "must be a Net or a SolverParameter"),
    ("Solver(adam, net=net)", "first argument must be a Net"),
    ("Solver(net)", "no learning rate is set"),
    ("Solver(net, optimizer=optax.adam)", "no learning rate is set"),
    ("Solver(net, optimizer='adam')", 'optax optimizer.*type="Adam"'),
    ("Solver(net, optimizer=adam, base_lr=0.1)", "base_lr has no effect"),
    ("Solver(net, optimizer=adam, momentum=0.9)", "momentum has no effect"),
    ("Solver(net, learning_rate=0.1)", 'Did you mean "base_lr"'),
    ("Solver(net, optimizer=adam, epochs=3)", 'Did you mean "max_iter"'),
    ("Solver(net, base_lr=optax.constant_schedule(1))", "put a schedule in an optax optimizer"),
    ("Solver(net, base_lr=0.1, max_iter=1e3)", "max_iter cannot be 1000.0"),
    ("Solver(net, base_lr=0.1, net_param=net)", "net_param= cannot be given"),
    ("Solver(net_param='net.prototxt')", "Pass a path as net="),
    ("Solver(net, base_lr=0.1, mesh=2)", "mesh must be"),
    ("Solver.from_string('solver.prototxt')", "is a path"),
    ("Solver.from_prototxt(net)", "not a Net"),
    ("Solver(net, adam, batch_size=8)", "size of the batches that you pass"),
    ("Solver(net, lambda: adam)", "optimizer must be an optax optimizer"),
    ("solver.init(key, dtype='flat')", "dtype must be a float type"),
    ("solver.step(run, None)", "a batch is a dict.*not None"),
    ("solver.step(run, inputs | {'path': 'a.png'})", 'no blob "path"'),
    ("solver.solve(run, iterations=1, batches=inputs | {'label': ['cat']})", "must hold numbers"),
    ("solver.solve(run, iterations=1, batches=inputs, callback=lambda run: 0)", "two arguments"),
    ("solver.init(0)", "key must be a JAX key"),
    ("solver.init(params)", "key must be a JAX key.*not a dict"),
    ("solver.init(weights=params)", "weights must be paths"),
    ("solver.init(weights=(params, state))", r"_replace\(params=params"),
    ("solver.step(params, inputs)", "must be the run that init returns, not a dict"),
    ("solver.step(inputs, run)", "must be the run that init returns"),
    ("solver.step((run, {}), inputs)", "Unpack the result of a step"),
    ("solver.step(run, (x, label))", "a batch is a dict"),
    ("solver.step(run, [x])", "a batch is a dict"),
    ("solver.step(run, {'x': x})", 'inputs has no "label"'),
    ("solver.apply_update(run, (params, state))", "structure of run.params"),
    ("solver.solve([inputs], iterations=1)", "must be the run that init returns, not a list"),
    ("solver.solve(run, batches=[inputs])", "pass iterations= to solve, or max_iter="),
    ("solver.solve(run, iterations=1)", "pass batches="),
    ("solver.solve(run, iterations=1e3)", "iterations must be an int"),
    ("solver.solve(run, iterations=1, batches=[(x, label)])", "a batch must be a dict"),
    ("solver.solve(run, iterations=1, batches=net.batches)", "batches must be a list"),
    ("solver.solve(run, iterations=1, batches=inputs, callback=[print])", "callback must be"),
    ("solver.test(run, [inputs])", "Pass data as batches="),
    ("solver.test(run, batches=iter([inputs]))", "needs a list of batches, or .* test_iter"),
    ("solver.snapshot(run)", "snapshots need a snapshot_prefix"),
    ("solver.restore(run)", "path must be a str or a Path, not a Run"),
]
COMPOSE_MISTAKES = [
    ("L.Conv(top, num_output=3)", 'Did you mean "Convolution"'),
    ("L.ReLU(x)", "not a Top"),
    ("L.Concat([top, top])", r"Concat\(\*tops\)"),
    ("L.InnerProduct(top, 10)", "pass fields by keyword"),
    ("L.InnerProduct(top, features=3)", 'Did you mean "num_output"'),
    ("L.Input(shape=(None, 3))", "must be an integer"),
    ("top + L.Input(shape=(4, 5))", "do not broadcast"),
    ("Net.from_layers([top, top])", "unpack it"),
]
ADAPTER_MISTAKES = [
    ("Module('net.prototxt', rngs=nnx.Rngs(0))", "net must be a jcaffe.Net"),
    ("Module(net)", "pass either params and state, or rngs"),
    ("Module(net, (params, state))", "but params is a tuple"),
    ("Module(net, rngs=key)", "rngs must be an nnx.Rngs"),
    ("Module(net, nnx.Rngs(0))", "by keyword"),
    ("Module(net, params)", r'state has no \["bn"\]'),
    ("Module(net, state, params)", "params and state are swapped"),
    ("jcaffe.onnx.export('net.prototxt', params, state, path)", "net must be a jcaffe.Net"),
    ("jcaffe.onnx.export(Module(net, params, state), params, state, path)", "not a Module"),
    ("jcaffe.onnx.export(net, path, params, state)", "must be a str or a Path, not a dict"),
    ("jcaffe.onnx.export(net, state, params, path)", "params and state are swapped"),
    ("jcaffe.onnx.export(net, params, state, path, inputs=x)", "inputs must be a dict"),
]
CHECK_MISTAKES = [
    ("check_net('net.prototxt')", "net must be a jcaffe.Net"),
    ("check_net(net, (params, state))", "but params is a tuple"),
    ("check_net(net, inputs)", "params contains the input"),
    ("check_layer(identity, (2, 3))", "decorate a forward with @jcaffe.layer"),
    ("check_layer((2, 3), 'ReLU')", "first argument must be a layer"),
    ("check_layer('ReLU', 2, 3)", "bottom 0 must be a shape"),
    ("check_layer('ReLU', (2, 3), seed=key)", "seed must be a non-negative int"),
]
LAYER_MISTAKES = [
    ("build_layer(lambda cfg, params, x: x * cfg.scale)", "config="),
    ("build_layer(lambda cfg, params, x: x @ params['w'])", "KeyError: 'w'"),
    ("build_layer(lambda cfg, params, x: x, params=('w',))", "has no def_init"),
    ("build_layer(lambda cfg, params, x: None)", "must return one array"),
    ("build_layer(lambda cfg, params, x: (x, x))", "must return one array"),
    ("build_layer(lambda cfg, params, x: x, bottoms=2)", "takes 2 bottoms, not 1"),
    ("build_layer(lambda cfg, params, x, rng: x)", "unknown argument .rng."),
]
# As in Python itself, an invalid declaration or an unknown keyword is a `TypeError`.
DECLARATION_MISTAKES = [
    ("jcaffe.layer(identity)", "needs a type name"),
    ("jcaffe.layer('A')(lambda x: x)", r"a function of \(cfg, params, x\), not of \(x\)"),
    ("jcaffe.layer('A')(lambda params, x: x)", r"a function of \(cfg, params, x\)"),
    ("jcaffe.layer('A')(Undecorated)", "not the class Undecorated"),
    ("jcaffe.layer('A', Undecorated)", "pass a block as config="),
    ("jcaffe.layer('A', config=Undecorated)", "decorate it with @jcaffe.config"),
    ("jcaffe.layer('A', config={'scale': 2})", "config must be a @jcaffe.config class"),
    ("jcaffe.layer('A', params={'w': x})", "def_init creates the arrays"),
    ("jcaffe.layer('A', bottoms=('x', 'y'))", "bottoms must be a count"),
    ("jcaffe.layer('A', labels=1)", r"such as \(1,\)"),
    ("jcaffe.layer('A', inputs=2)", 'cannot declare "inputs"'),
    ("jcaffe.config(Undecorated)", "takes the name of a block"),
    ("jcaffe.config('a_param')(identity)", "must be a class"),
    ("jcaffe.config('a_param')(type('A', (), {'scale': 2.0}))", "needs a type annotation"),
    ("net.replace(mode='train')", r"^Net\(\) got an unexpected keyword argument 'mode'"),
]


class Undecorated:
    scale: float = 2.0


def identity(cfg, params, x):
    return x


def build_layer(forward, **declarations):
    jcaffe.layer("Mine", **declarations)(forward)
    layer = 'layer { name: "a" type: "Mine" bottom: "x" top: "y" }'
    return jcaffe.Net.from_string('input: "x" input_shape { dim: [2, 3] }' + layer)


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    net, key, adam = jcaffe.Net.from_string(TEXT), jax.random.key(0), optax.adam(1e-3)
    solver = jcaffe.Solver(net, optimizer=adam)
    run = solver.init(key)
    x, label = np.ones((2, 3, 4, 5), np.float32), np.zeros(2)
    return globals() | {
        "Net": jcaffe.Net,
        "Solver": jcaffe.Solver,
        "jnp": jnp,
        "key": key,
        "adam": adam,
        "net": net,
        "solver": solver,
        "run": run,
        "params": run.params,
        "state": run.state,
        "x": x,
        "label": label,
        "inputs": {"x": x, "label": label},
        "nnx": nnx,
        "Module": Module,
        "check_layer": check_layer,
        "check_net": check_net,
        "top": L.Input(shape=(2, 3)),
        "path": tmp_path_factory.mktemp("mistakes") / "absent",
    }


def assert_one_short_error(error):
    report = "".join(traceback.format_exception(error))
    assert report.count("Traceback (most recent call last)") == 1, report
    assert "\n" not in str(error) and len(str(error)) < 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *NET_MISTAKES,
        *SOLVER_MISTAKES,
        *COMPOSE_MISTAKES,
        *ADAPTER_MISTAKES,
        *CHECK_MISTAKES,
        *LAYER_MISTAKES,
    ],
)
def test_mistake_raises_one_short_error(namespace, call, message):
    with pytest.raises(jcaffe.Error, match=message) as raised:
        eval(call, namespace)
    assert_one_short_error(raised.value)


@pytest.mark.parametrize(("call", "message"), DECLARATION_MISTAKES)
def test_invalid_declaration_raises_one_short_type_error(namespace, call, message):
    with pytest.raises(TypeError, match=message) as raised:
        eval(call, namespace)
    assert_one_short_error(raised.value)


@pytest.mark.parametrize("error_type", [ValueError, TypeError, KeyError, AttributeError])
@pytest.mark.parametrize("failing_row_count", [2, 5], ids=["build", "call"])
def test_traceback_ends_at_line_in_user_layer(error_type, failing_row_count):
    def forward(cfg, params, x):
        if len(x) == failing_row_count:
            raise error_type("planted")
        return x

    with pytest.raises(jcaffe.Error, match=r'layer "a" \(Mine\).*planted') as raised:
        build_layer(forward).apply({}, {}, {"x": np.ones((5, 3))})
    assert_one_short_error(raised.value)
    assert traceback.extract_tb(raised.tb)[-1].line == 'raise error_type("planted")'


def test_legacy_key_gives_the_results_of_a_typed_key(namespace):
    net, inputs = namespace["net"], namespace["inputs"] | {"x": np.arange(120).reshape(2, 3, 4, 5)}
    typed, legacy = (
        net.apply(*net.init(key), inputs, key=key, train=True, outputs="h")[0]["h"]
        for key in (jax.random.key(3), jax.random.PRNGKey(3))
    )
    assert typed.any() and not typed.all()
    np.testing.assert_array_equal(typed, legacy)
