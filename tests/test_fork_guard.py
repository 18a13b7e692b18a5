"""A forked process works if JAX had not started, and otherwise raises instead of deadlocking."""

import subprocess
import sys

from tests.conftest import ROOT

SCRIPT = """
import os, signal, sys
import numpy as np
import jcaffe, jcaffe.testing
import jax

NET = '''layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }
         layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
                 inner_product_param { num_output: 1 bias_filler { value: 5 } } }'''
SOLVER = 'net_param { %s } base_lr: 1 lr_policy: "fixed" max_iter: 1' % NET
inputs = {"x": np.ones((2, 3), np.float32)}

def run_in_child(expression):
    if not os.fork():
        signal.alarm(120)
        try:
            print(expression, "->", eval(expression), flush=True)
        except jcaffe.Error as error:
            print(expression, "->", type(error).__name__, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, expression

net = jcaffe.Net.from_string(NET)
run_in_child("net.apply(*net.init(jax.random.key(0)), inputs)[0]['y'].tolist()")
key = jax.random.key(0)
run_in_child("net.init(key)")
params, state = net.init(key)
predict, solver = net.predictor(params, state), jcaffe.Solver.from_string(SOLVER)
run = solver.init()
for expression in sys.argv[1:]:
    run_in_child(expression)
"""

ENTRY_POINTS = [
    "net.apply(params, state, inputs)",
    "net.loss(params, state, inputs)",
    "net.load('weights')",
    "net.predictor(params, state)",
    "predict(inputs)",
    "jcaffe.Solver.from_string(SOLVER)",
    "solver.init()",
    "solver.step(run, inputs)",
    "solver.gradients(run, inputs)",
    "solver.apply_update(run, params)",
    "solver.solve(run, batches=[inputs])",
    "solver.test(run)",
    "solver.snapshot(run)",
    "solver.restore('state')",
    "jcaffe.testing.check_net(net)",
    """jcaffe.testing.check_layer('type: "ReLU"', (2, 3))""",
]


def test_entry_points_raise_only_if_the_parent_had_started_jax():
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, *ENTRY_POINTS]
    first, *others = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert first.endswith("-> [[5.0], [5.0]]")
    assert others == [f"{call} -> ForkError" for call in ("net.init(key)", *ENTRY_POINTS)]
