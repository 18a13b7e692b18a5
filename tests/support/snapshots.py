"""Snapshots in an earlier format."""

import dataclasses
import io
import json

import numpy as np

from jcaffe import formats


def remove_optional_keys(path):
    """Rewrite a solver state file in the format of the first release."""
    state = formats.read_solver_state(path)
    arrays = dict(np.load(io.BytesIO(state.extra)))
    manifest = json.loads(arrays["manifest"].item())
    del manifest["solver_type"], manifest["writer_positions"]
    np.savez(buffer := io.BytesIO(), **arrays | {"manifest": np.bytes_(json.dumps(manifest))})
    formats.write_solver_state(path, dataclasses.replace(state, extra=buffer.getvalue()))
