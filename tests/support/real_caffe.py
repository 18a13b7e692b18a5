"""Runs real Caffe in a child process: it has its own Python, and aborts on any error."""

import os
import pickle
import subprocess
import tempfile
import textwrap
from pathlib import Path

import numpy as np

PREFIX = Path(os.environ.get("JCAFFE_CAFFE", Path.home() / ".cache/jcaffe/caffe"))

_SCRIPT_TEMPLATE = """
import pickle, sys
import numpy as np
import caffe
given = pickle.load(open(sys.argv[1], "rb"))
{code}
pickle.dump(result, open(sys.argv[2], "wb"))
"""


class _Pickler(pickle.Pickler):
    """NumPy 2 pickles arrays under names that NumPy 1, in Caffe's Python, does not have."""

    def reducer_override(self, value):
        if isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value)
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def is_installed():
    return (PREFIX / "bin/caffe").exists()


def run_tool(name, *args, cwd=None, check=True, log=True):
    """Run one of Caffe's executables, such as ``caffe`` or ``convert_imageset``."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    env |= {"GLOG_minloglevel": "0" if log else "2", "GLOG_logtostderr": "1"}
    command = [PREFIX / "bin" / name, *map(str, args)]
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert not (check and process.returncode), f"Caffe's {name} failed:\n{process.stderr[-3000:]}"
    return process


def run_python(code, given=None, cwd=None):
    """Run pycaffe code that reads ``given`` and sets ``result``. Arrays must be NumPy's."""
    with tempfile.TemporaryDirectory() as directory:
        script, input_path, output_path = (
            Path(directory, name) for name in ("run.py", "in", "out")
        )
        script.write_text(_SCRIPT_TEMPLATE.format(code=textwrap.dedent(code)))
        with input_path.open("wb") as file:
            _Pickler(file, protocol=4).dump(given)
        run_tool("python", script, input_path, output_path, cwd=cwd, log=False)
        return pickle.loads(output_path.read_bytes())
