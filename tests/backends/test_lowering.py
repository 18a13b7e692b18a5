"""The benchmark nets' training steps, as they are lowered for a GPU and for a TPU."""

import collections
import re

import jax
import pytest

import jcaffe
from benchmarks import compare, workload
from jcaffe.kernels import dispatch
from jcaffe.kernels.cpu.scheduling import add_control_dependency

pytestmark = pytest.mark.slow

# Operations that only the CPU's kernels and hints, or a host layer, would add to these nets.
FORBIDDEN = {"optimization_barrier", "while", "case", "custom_call", "send", "recv"}
FORBIDDEN |= {add_control_dependency.__name__}


def lower_training_step(name, platforms, tmp_path, **options):
    """The net, and the operations of its step for each platform as ``(name, line)``."""
    net = workload.add_loss(jcaffe.Net.from_prototxt(compare.CLASSIC_NETS[name]))
    (tmp_path / "net.prototxt").write_text(net.to_prototxt())
    solver = jcaffe.Solver.from_string(workload.SOLVER.format(tmp_path / "net.prototxt"), **options)
    run = jax.eval_shape(solver.init, jax.random.key(0))
    batch = {blob: jax.ShapeDtypeStruct(shape, "float32") for blob, shape in net.inputs.items()}
    with jax.default_matmul_precision(None):
        traced = jax.jit(solver.step).trace(run, batch)
    texts = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in platforms]
    return net, [list_operations(text) for text in texts]


def list_operations(text):
    # Random bits are a loop or a custom call, depending on the platform.
    text = re.sub(r"func\.func private @\w*threefry.*?\n  }\n", "", text, flags=re.DOTALL)
    hints = re.findall(rf"call @({add_control_dependency.__name__})()", text)
    return hints + re.findall(r"stablehlo\.(\w+)(.*)", text)


def check_operations(net, operations):
    counts = collections.Counter(name for name, _ in operations)
    layer_counts = collections.Counter(node.layer.type for node in net.plan.nodes)
    assert not FORBIDDEN & counts.keys()
    # Forward, weight gradient and input gradient, which the first convolution does not need.
    assert counts["convolution"] == 3 * layer_counts["Convolution"] - 1
    assert counts["dot_general"] == 3 * layer_counts["InnerProduct"]
    products = [line for name, line in operations if name in ("convolution", "dot_general")]
    assert all("HIGHEST" in line for line in products)

    # The input is transposed once. The last feature map and its gradient return to Caffe's layout,
    # and a Dropout mask is drawn in it. Depthwise weights are transposed too, but are not blobs.
    pattern = re.compile(r"dims = \[0, (2, 3, 1|3, 1, 2)\].*x(f32|i1)>$")
    dtypes = [match[2] for name, line in operations if (match := pattern.search(line))]
    assert dtypes.count("f32") == 3 and dtypes.count("i1") <= layer_counts["Dropout"]


@pytest.mark.parametrize("name", compare.CLASSIC_NETS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_on_an_accelerator_has_no_cpu_code(name, platform, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_get_platform", lambda device: platform)
    net, (operations,) = lower_training_step(name, [platform], tmp_path)
    check_operations(net, operations)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="traces the CPU's kernels")
@pytest.mark.parametrize("name", ["caffenet", "mobilenet"])
def test_step_exported_from_a_cpu_has_no_cpu_code(name, tmp_path):
    net, (on_cpu, *exported) = lower_training_step(name, ["cpu", "cuda", "tpu"], tmp_path)
    assert {"optimization_barrier", add_control_dependency.__name__} <= dict(on_cpu).keys()
    for operations in exported:
        check_operations(net, operations)
