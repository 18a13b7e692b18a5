"""The state for an exact resume that Caffe's solver state lacks, serialised as an .npz archive.

docs/training.md describes the format. Increment `VERSION` for any change except an optional key.
"""

import dataclasses
import io
import json
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

VERSION = 1


@dataclasses.dataclass
class ExtraState:
    """``state`` and ``optimizer`` map paths in a pytree, such as ``['lstm']['h']``, to arrays."""

    key: jax.Array
    weights_crc32: int
    state: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray] | None
    solver_type: str | None = None
    writer_positions: dict[str, int] = dataclasses.field(default_factory=dict)


def is_key(value: Any) -> bool:
    """Return whether ``value`` is a typed random key, which NumPy cannot represent."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def flatten_by_path(tree: Any) -> dict[str, np.ndarray]:
    """Return the leaves of ``tree`` by path, converted to dtypes that .npz supports."""

    def to_numpy(leaf: Any) -> np.ndarray:
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return array if array.dtype.kind in "fiubc" else array.astype(np.float32)

    return {jax.tree_util.keystr(path): to_numpy(x) for path, x in jax.tree.leaves_with_path(tree)}


def restore_leaves(template: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Invert `flatten_by_path`. Leaves missing from ``arrays`` keep their ``template`` values."""

    def restore_leaf(path: Any, leaf: Any) -> Any:
        if (array := arrays.get(jax.tree_util.keystr(path))) is None:
            return leaf
        if is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
        return array.astype(jnp.result_type(leaf))

    return jax.tree.map_with_path(restore_leaf, template)


def encode(extra: ExtraState) -> bytes:
    """Return the archive's bytes, which are a deterministic function of ``extra``."""
    manifest: dict[str, Any] = {
        "version": VERSION,
        "key_impl": str(jax.random.key_impl(extra.key)),
        "weights_crc32": extra.weights_crc32,
        "solver_type": extra.solver_type,
        "writer_positions": extra.writer_positions,
    }
    arrays: dict[str, Any] = {"key": np.asarray(jax.random.key_data(extra.key))}
    for part, leaves in (("state", extra.state), ("optimizer", extra.optimizer)):
        manifest[part] = None if leaves is None else list(leaves)
        arrays |= {f"{part}_{i}": leaf for i, leaf in enumerate((leaves or {}).values())}
    buffer = io.BytesIO()
    np.savez(buffer, manifest=np.bytes_(json.dumps(manifest)), **arrays)
    return buffer.getvalue()


def decode(content: bytes) -> ExtraState:
    """Parse the output of `encode`. Raise `ValueError` if it is corrupt or of another version."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as members:
            if sum(member.file_size for member in members.infolist()) > len(content):
                raise ValueError("it is compressed")
        with np.load(io.BytesIO(content)) as archive:
            manifest = json.loads(archive["manifest"].item())
            if (version := manifest["version"]) == VERSION:
                state, optimizer = (
                    {path: archive[f"{part}_{i}"] for i, path in enumerate(manifest[part] or ())}
                    for part in ("state", "optimizer")
                )
                key = jax.random.wrap_key_data(archive["key"], impl=manifest["key_impl"])
                is_custom = manifest["optimizer"] is not None
                positions = dict(manifest.get("writer_positions", {}))
                if not all(type(value) is int and value >= 0 for value in positions.values()):
                    raise ValueError("writer_positions must hold non-negative integers")
                return ExtraState(
                    key,
                    manifest["weights_crc32"],
                    state,
                    optimizer if is_custom else None,
                    manifest.get("solver_type"),
                    positions,
                )
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, MemoryError) as error:
        raise ValueError(f"jcaffe's extra state is corrupt: {error}") from error
    raise ValueError(
        f"jcaffe's extra state has format version {version}, and this release reads "
        f"{VERSION}. Upgrade jcaffe"
    )
