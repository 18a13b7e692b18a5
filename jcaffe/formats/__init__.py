"""Readers and writers of Caffe's nets, solvers, weights, solver states, means and records."""

from jcaffe.formats.datum import decode_datum, encode_datum
from jcaffe.formats.files import create_atomic_path, read_text
from jcaffe.formats.forks import find_fork
from jcaffe.formats.means import read_blob, write_blob
from jcaffe.formats.overwrite import check_overwrite
from jcaffe.formats.prototxt import (
    parse_layer,
    parse_net,
    parse_solver,
    read_net,
    read_solver,
    to_text,
)
from jcaffe.formats.rewrite import upgrade_file
from jcaffe.formats.solver_state import SolverState, read_solver_state, write_solver_state
from jcaffe.formats.upgrade import net_from_proto, solver_from_proto
from jcaffe.formats.weights import StoredLayer, read_weights, write_weights
from jcaffe.schema.blobs import StoredBlob

__all__ = [
    "SolverState",
    "StoredBlob",
    "StoredLayer",
    "check_overwrite",
    "create_atomic_path",
    "decode_datum",
    "encode_datum",
    "find_fork",
    "net_from_proto",
    "parse_layer",
    "parse_net",
    "parse_solver",
    "read_blob",
    "read_net",
    "read_solver",
    "read_solver_state",
    "read_text",
    "read_weights",
    "solver_from_proto",
    "to_text",
    "upgrade_file",
    "write_blob",
    "write_solver_state",
    "write_weights",
]
