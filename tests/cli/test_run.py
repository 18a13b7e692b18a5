"""``jcaffe run``, compared with plain ``python``."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ENV = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
RUN_ARGS = ("-m", "jcaffe", "run")

REPORT_SCRIPT = """
import atexit, pickle, sys, warnings
import sibling

class Picklable:
    pass

atexit.register(lambda: print(len(pickle.dumps(Picklable()))))
warnings.warn("careful")
print(sys.argv, __name__, __file__, __spec__, __package__, sys.path, sibling.__file__)
print(sorted({"jax", "cv2", "numpy", "caffe"} & set(sys.modules)))
"""


def run_python(directory, *args):
    result = subprocess.run([sys.executable, *args], cwd=directory, env=ENV, capture_output=True)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@pytest.mark.parametrize(
    ("ending", "args"),
    [
        ("", ["--help", "-h", "--import", "x", "--version", "train", "-i", "--", "run"]),
        ("sys.exit(3)", ["--", "a"]),
        ("sys.exit('no')", []),
        ("open('absent')", []),
        ("print 'old'", []),
    ],
)
def test_script_behaves_as_under_python(tmp_path, ending, args):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/sibling.py").touch()
    (tmp_path / "tools/script.py").write_text(REPORT_SCRIPT + ending)
    command = ["tools/script.py", *args]
    assert run_python(tmp_path, *RUN_ARGS, *command) == run_python(tmp_path, *command)


@pytest.mark.parametrize(("args", "expected"), [([], "SCRIPT is required"), (["no.py"], "no.py")])
def test_missing_script_is_reported(tmp_path, args, expected):
    status, _, errors = run_python(tmp_path, *RUN_ARGS, *args)
    assert status == 1 and expected in errors and "Traceback" not in errors


def test_import_caffe_returns_pycaffe_regardless_of_sys_path(tmp_path):
    (tmp_path / "python/caffe").mkdir(parents=True)
    (tmp_path / "python/caffe/__init__.py").write_text("raise SystemExit('real Caffe')")
    (tmp_path / "script.py").write_text("""
import importlib.util, sys
sys.path.insert(0, "python")
from caffe.proto import caffe_pb2
import caffe.io
from caffe import layers
from caffe._caffe import Net
import jcaffe.pycaffe.io

assert caffe is jcaffe.pycaffe and caffe.io is jcaffe.pycaffe.io and Net is caffe.Net
assert caffe.io.caffe_pb2 is caffe_pb2 and caffe.io.__name__ == "jcaffe.pycaffe.io"
assert importlib.util.find_spec("caffe.absent") is None
""")
    assert run_python(tmp_path, *RUN_ARGS, "script.py") == (0, "", "")
    assert "real Caffe" in run_python(tmp_path, "script.py")[2]


def test_engine_flag_applies_to_script_nets(tmp_path):
    (tmp_path / "net.prototxt").write_text("""
input: "x" input_shape { dim: [1, 1, 1, 1] }
layer { type: "PriorBox" bottom: "x" bottom: "x" top: "y" prior_box_param { min_size: 32 } }""")
    (tmp_path / "script.py").write_text("""
import caffe
from jcaffe import dnn

net = caffe.Net("net.prototxt", caffe.TEST)
other = dnn.readNetFromCaffe("net.prototxt")
other.setInput(net.blobs["x"].data)
print(net.forward()["y"].shape, other.forward().shape)
""")
    result = run_python(tmp_path, *RUN_ARGS, "--engine", "PriorBox=faceboxes", "script.py")
    assert result == (0, "(1, 2, 64) (1, 2, 64)\n", "")


def test_opencv_is_patched_without_jax_and_in_spawned_workers(tmp_path):
    pytest.importorskip("cv2")
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys
from cv2.dnn import readNetFromCaffe, blobFromImage
import cv2

def print_modules():
    patched = readNetFromCaffe, cv2.dnn.readNet, cv2.dnn_DetectionModel
    print({each.__module__.split(".")[0] for each in patched}, "jax" in sys.modules, flush=True)

if __name__ == "__main__":
    cv2.dnn_registerLayer("Crop", dict)
    print(sys.modules["jcaffe.dnn.registered"].CLASSES)
    cv2.dnn_unregisterLayer("Crop")
    print_modules()
    multiprocessing.get_context("spawn").Process(target=print_modules).start()
""")
    lines = "{'Crop': [<class 'dict'>]}\n" + "{'jcaffe'} False\n" * 2
    assert run_python(tmp_path, *RUN_ARGS, "script.py") == (0, lines, "")


def test_forked_workers_run_or_raise_without_deadlock(tmp_path):
    (tmp_path / "net.prototxt").write_text(
        'input: "x" input_shape { dim: [1, 2] } '
        'layer { name: "y" type: "Softmax" bottom: "x" top: "y" }'
    )
    (tmp_path / "script.py").write_text("""
import multiprocessing
import caffe, jcaffe.dnn

def run_nets():
    preloaded_net.setInput([[0, 0]])
    return [caffe.Net("net.prototxt", 1).forward()["y"].tolist(), preloaded_net.forward().tolist()]

def run_in_worker(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(pool.apply_async(function).get(300))
        except RuntimeError as error:
            print("spawn" in str(error))

def run_parent_net():
    return net.forward()

caffe.set_mode_cpu()
preloaded_net = jcaffe.dnn.readNetFromCaffe("net.prototxt")
run_in_worker(run_nets)
net = caffe.Net("net.prototxt", 1)
run_in_worker(run_nets)
run_in_worker(run_parent_net)
""")
    expected = "[[[0.5, 0.5]], [[0.5, 0.5]]]"
    assert run_python(tmp_path, *RUN_ARGS, "script.py")[:2] == (0, f"{expected}\nTrue\nTrue\n")


def test_shim_installs_after_caffe_and_cv2_are_imported(tmp_path):
    pytest.importorskip("cv2")
    (tmp_path / "caffe.py").write_text("Net = 'real Caffe'")
    cells = """
import caffe, cv2, importlib.util, jcaffe.dnn, jcaffe.shim
with jcaffe.shim.alias_caffe():
    assert "pycaffe" in importlib.util.find_spec("caffe").origin
assert importlib.import_module("caffe") is caffe
assert getattr(cv2.dnn, "readNetFromCaffe", None) is not jcaffe.dnn.readNetFromCaffe

jcaffe.shim.install()
jcaffe.shim.install()
assert "pycaffe" in importlib.util.find_spec("caffe").origin
assert cv2.dnn.readNetFromCaffe is jcaffe.dnn.readNetFromCaffe
try:
    cv2.dnn.readNet("absent.onnx")
except cv2.error as error:
    print(isinstance(error, jcaffe.Error))
"""
    assert run_python(tmp_path, "-c", cells)[:2] == (0, "False\n")
