"""The messages that contain arrays: blobs, database records and solver states."""

from jcaffe.schema.declare import Double, field, message
from jcaffe.schema.messages import BlobShape


@message
class BlobProto:
    """An array. Legacy files store four named dimensions instead of ``shape``."""

    shape: BlobShape | None = field(None, number=7)
    data: tuple[float, ...] = field((), number=5, label="packed")
    diff: tuple[float, ...] = field((), number=6, label="packed")
    double_data: tuple[Double, ...] = field((), number=8, label="packed")
    double_diff: tuple[Double, ...] = field((), number=9, label="packed")
    num: int | None = field(None, number=1)
    channels: int | None = field(None, number=2)
    height: int | None = field(None, number=3)
    width: int | None = field(None, number=4)


@message
class BlobProtoVector:
    """A list of arrays."""

    blobs: tuple[BlobProto, ...] = field((), number=1)


@message
class Datum:
    """One record of an LMDB or LevelDB."""

    channels: int = field(0, number=1)
    height: int = field(0, number=2)
    width: int = field(0, number=3)
    data: bytes = field(b"", number=4)
    label: int = field(0, number=5)
    float_data: tuple[float, ...] = field((), number=6)
    encoded: bool = field(False, number=7)


@message
class SolverState:
    """The state that a solver needs to resume, excluding the weights."""

    iter: int = field(0, number=1)
    learned_net: str = field("", number=2)
    history: tuple[BlobProto, ...] = field((), number=3)
    current_step: int = field(0, number=4)
