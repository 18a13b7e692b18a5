"""FLOWriter, PFMWriter and FloatWriter, with which FlowNet's deploy nets save their results."""

import contextlib
import re
import struct
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jcaffe.errors import DataError, add_error_location
from jcaffe.formats import create_atomic_path
from jcaffe.layers.data.writer import Writer
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config

FORMAT_CHANNELS = {"flo": (2,), "pfm": (1, 3)}  # Formats that restrict the channel count.


@config("writer_param")
class WriterParameter:
    file: str = ""
    folder: str = ""
    prefix: str = ""
    suffix: str = ""
    normalize: bool = False
    scale: float = 1.0


class FileWriter(Writer):
    """The output paths of one net. ``position`` is the index of its next pass."""

    def __init__(self, cfg: WriterParameter, root: Path, extension: str) -> None:
        self.cfg, self._root, self._extension = cfg, root, extension
        super().__init__(self.get_path(0, None))

    def get_path(self, pass_index: int, item_index: int | None) -> Path:
        """The file for one item of a batch. ``item_index`` is None in a batch of one."""
        cfg, item = self.cfg, "" if item_index is None else f"({item_index:03})"
        name = f"{cfg.prefix}{pass_index:07}{item}{cfg.suffix}.{self._extension}"
        return self._root / (cfg.file or f"{cfg.folder or '.'}/{name}")

    def list_files(self) -> Iterable[Path]:
        if self.cfg.file:
            return [self.path]
        prefix, suffix = self.cfg.prefix.rpartition("/")[2], f"{self.cfg.suffix}.{self._extension}"
        pattern = re.compile(rf"{re.escape(prefix)}\d{{7,}}(\(\d{{3,}}\))?{re.escape(suffix)}")
        with contextlib.suppress(OSError):  # The first pass creates the directory.
            return [path for path in self.path.parent.iterdir() if pattern.fullmatch(path.name)]
        return []

    def estimate_position(self, pass_count: int) -> int:
        return pass_count


def setup(
    extension: str, cfg: WriterParameter, x: np.ndarray, *, root: Path, warn: Callable[[str], None]
) -> FileWriter:
    if cfg.normalize or cfg.scale != 1:
        warn("normalize and scale have no effect, as in FlowNet")
    return FileWriter(cfg, root, extension)


def infer_shapes(extension: str, files: FileWriter, x: np.ndarray) -> list[tuple[int, ...]]:
    """Validate the bottom's shape against the file format. A writer has no tops."""
    n, c, _, _ = get_image_shape(x)
    if c not in (channels := FORMAT_CHANNELS.get(extension, (c,))):
        raise ValueError(f"needs {' or '.join(map(str, channels))} channels, not {c}")
    if files.cfg.file and n > 1:
        raise ValueError(f"file holds one item, not {n}: set the field folder instead")
    return []


def write_items(files: FileWriter, header: bytes, items: np.ndarray) -> None:
    """A file for each item: the header, then its values in float32."""
    for i, item in enumerate(items):
        path = files.get_path(files.position, i if len(items) > 1 else None)
        with add_error_location(path, DataError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with create_atomic_path(path) as temporary:
                temporary.write_bytes(header + item.astype("<f4").tobytes())
    files.position += 1


def create_declaration(extension: str) -> dict[str, Any]:
    """The arguments of `layer` for the writer of one format."""
    return {
        "config": WriterParameter,
        "tops": 0,
        "host": True,
        "differentiable": False,
        "setup": partial(setup, extension),
        "shapes": partial(infer_shapes, extension),
    }


@layer("FLOWriter", **create_declaration("flo"))
def flo_writer(cfg: FileWriter, params: Blobs, x: np.ndarray) -> None:
    """Writes a flow of (N, 2, H, W) in Middlebury's format, to ``file`` if that is given.

    Otherwise the path is ``folder/<prefix>0000000<suffix>.flo``, where the number counts this
    net's passes. In a batch, each item appends its index to the number: ``0000000(001)``.
    """
    infer_shapes("flo", cfg, x)
    header = struct.pack("<4sii", b"PIEH", x.shape[3], x.shape[2])
    write_items(cfg, header, np.moveaxis(x, 1, -1))


@layer("PFMWriter", **create_declaration("pfm"))
def pfm_writer(cfg: FileWriter, params: Blobs, x: np.ndarray) -> None:
    """Like FLOWriter, but writes ``-x`` as a ``.pfm`` image: DispNet's disparities are negative."""
    infer_shapes("pfm", cfg, x)
    header = b"%s\n%d %d\n-1.0\n" % (b"Pf" if x.shape[1] == 1 else b"PF", x.shape[3], x.shape[2])
    write_items(cfg, header, -np.moveaxis(x, 1, -1)[:, ::-1])


@layer("FloatWriter", **create_declaration("float3"))
def float_writer(cfg: FileWriter, params: Blobs, x: np.ndarray) -> None:
    """Like FLOWriter, but writes any number of channels, plane by plane, as ``.float3``."""
    infer_shapes("float3", cfg, x)
    write_items(cfg, b"float\n3\n%d\n%d\n%d\n" % x.shape[:0:-1], x)
