"""`optimise=False` and the precision of products, through every interface."""

import re

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import dnn, pycaffe
from jcaffe.backends import base
from jcaffe.kernels.cpu import convolution

NET = """
force_backward: true
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 16 dim: 12 dim: 12 } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "h"
        convolution_param { num_output: 16 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "fc" type: "InnerProduct" bottom: "h" top: "y" loss_weight: 1
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
"""
X = np.random.default_rng(0).standard_normal((2, 16, 12, 12), np.float32)


def run_apply(directory, optimise):
    net = jcaffe.Net.from_string(NET, optimise=optimise)
    params, state = net.load(directory / "weights")
    jax.grad(lambda params: net.loss(params, state, {"x": X})[0])(params)


def run_predictor(directory, optimise):
    net = jcaffe.Net.from_string(NET, optimise=optimise)
    net.predictor(*net.load(directory / "weights"))({"x": X})


def run_solver(directory, optimise):
    solver = jcaffe.Solver.from_prototxt(directory / "solver", optimise=optimise)
    solver.step(solver.init(), {"x": X})


def run_pycaffe(directory, optimise):
    net = pycaffe.Net(directory / "net", directory / "weights", pycaffe.TEST, optimise=optimise)
    net.forward(x=X)
    net.backward()


def run_pycaffe_solver(directory, optimise):
    pycaffe.get_solver(directory / "solver", optimise=optimise).step(1)


def run_dnn(directory, optimise):
    net = dnn.readNetFromCaffe(directory / "net", directory / "weights", optimise=optimise)
    net.setInput(X)
    net.forward()


class TunedCodeRan(BaseException):
    pass


def raise_tuned_code_ran(*args, **kwargs):
    raise TunedCodeRan


@pytest.mark.parametrize(
    "run", [run_apply, run_predictor, run_solver, run_pycaffe, run_pycaffe_solver, run_dnn]
)
def test_optimise_false_runs_no_pass_and_no_tuned_kernel(run, tmp_path, monkeypatch):
    net = jcaffe.Net.from_string(NET)
    net.save(tmp_path / "weights", *net.init(jax.random.key(0)))
    (tmp_path / "net").write_text(NET)
    (tmp_path / "solver").write_text(f'net: "{tmp_path}/net" base_lr: 0.1 lr_policy: "fixed"')
    for name in ("convolve", "compute_input_gradient", "compute_weight_gradient"):
        monkeypatch.setattr(convolution, name, raise_tuned_code_ran)
    if jax.default_backend() == "cpu":
        with pytest.raises(TunedCodeRan):
            run(tmp_path, optimise=True)
    monkeypatch.setattr(base, "verify_plan", raise_tuned_code_ran)
    run(tmp_path, optimise=False)


@pytest.mark.parametrize("backward", ["hand", "auto"])
@pytest.mark.parametrize(
    ("compute_dtype", "expected"),
    [(None, "HIGHEST"), ("float32", "HIGHEST"), ("tf32", "HIGH"), ("bfloat16", "DEFAULT")],
)
def test_products_have_the_precision_of_compute_dtype(compute_dtype, expected, backward):
    net = jcaffe.Net.from_string(NET, compute_dtype=compute_dtype, backward=backward)
    params, state = jax.eval_shape(net.init, jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda params, x: net.loss(params, state, {"x": x})[0], (0, 1)))
    with jax.default_matmul_precision(None):
        text = gradient.trace(params, X).lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    precisions = [set(re.findall("HIGHEST|HIGH", line)) or {"DEFAULT"} for line in products]
    assert len(precisions) >= 5 and precisions == [{expected}] * len(precisions)


@pytest.mark.parametrize("value", ["int32", "tf33"])
def test_invalid_compute_dtype_is_rejected(value):
    with pytest.raises(jcaffe.Error, match=f'float type or "tf32", not .{value}'):
        jcaffe.Net.from_string(NET, compute_dtype=value)
