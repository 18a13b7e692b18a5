import numpy as np
import pytest

from jcaffe.formats import SolverState, StoredBlob, read_solver_state, write_solver_state

NAMES = ("s.solverstate", "s.solverstate.h5")
SOLVER = """
base_lr: 1 lr_policy: "fixed" momentum: 0.5 snapshot_prefix: "reference" snapshot_format: {}
net_param {{
  layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: 1 dim: 3 }} }} }}
  layer {{ name: "f" type: "InnerProduct" bottom: "x" top: "y"
           inner_product_param {{ num_output: 2 }} }} }}
"""


def to_comparable_dict(state):
    return vars(state) | {"history": [blob.data.tolist() for blob in state.history]}


@pytest.mark.parametrize("name", NAMES)
def test_solver_state_round_trips(name, tmp_path):
    history = [StoredBlob(np.full((2,) * (i % 3), i, "f4")) for i in range(12)]
    state = SolverState(7, "mes poids/é.caffemodel", history, 2, b"\0extra\0")
    write_solver_state(tmp_path / name, state)
    assert to_comparable_dict(read_solver_state(tmp_path / name)) == to_comparable_dict(state)


def test_solver_state_interoperates_with_caffe(caffe, tmp_path):
    history = [np.arange(6, dtype="f4").reshape(2, 3), np.float32([6, 7])]
    state = SolverState(7, "w.caffemodel", [*map(StoredBlob, history)], 2, b"extra")
    for name, snapshot_format in zip(NAMES, ("BINARYPROTO", "HDF5"), strict=True):
        write_solver_state(tmp_path / name, state)
        (tmp_path / f"{name}.prototxt").write_text(SOLVER.format(snapshot_format))
    code = """
        for name in given:
            solver = caffe.SGDSolver(name + ".prototxt")
            solver.net.save("w.caffemodel")
            solver.restore(name)
            solver.snapshot()
        result = None
    """
    caffe.run_python(code, NAMES, cwd=tmp_path)
    for suffix in ("", ".h5"):
        reference = read_solver_state(tmp_path / f"reference_iter_7.solverstate{suffix}")
        changed = {"learned_net": f"reference_iter_7.caffemodel{suffix}", "extra": b""}
        assert to_comparable_dict(reference) == to_comparable_dict(state) | changed
