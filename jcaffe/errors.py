"""Exceptions and warnings that name the file, the layer and the field."""

import contextlib
import dataclasses
import difflib
import importlib
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType


class Error(Exception):
    """Base class of all errors about a user's files or settings."""


class FormatError(Error, ValueError):
    """A file cannot be parsed in the expected format."""


class NetError(Error, ValueError):
    """A net's definition or a call's arguments are invalid."""


class WeightsError(Error, ValueError):
    """Stored weights do not match the net."""


class DataError(Error, ValueError):
    """A data source, or a value in it, is invalid."""


class SolverError(Error, ValueError):
    """A solver's settings are invalid, or training cannot continue."""


class MissingExtra(Error, ImportError):
    """An optional library is not installed."""


class JcaffeWarning(UserWarning):
    """Behavior that matches Caffe but is probably unintended."""


@dataclasses.dataclass(frozen=True)
class SourceLocation:
    """The source location of a layer. Formats as ``net.prototxt:4: layer "ip1" (ReLU)``."""

    file: str = ""
    line: int | None = None
    layer: str | None = None
    type: str = ""

    def __str__(self) -> str:
        file = f"{self.file}:{self.line}" if self.file and self.line else self.file
        layer = "" if self.layer is None else f'layer "{self.layer}" ({self.type})'
        return ": ".join(part for part in (file, layer) if part)


@contextlib.contextmanager
def add_error_location(location: object, error_type: type[Error] = NetError) -> Iterator[None]:
    """Prefix ``location`` to errors raised in the block, so that layers need not track theirs.

    Built-in exceptions that indicate invalid input are converted to ``error_type``. The result is
    one exception, whose traceback ends at the line that raised the original.
    """
    try:
        yield
    except Error as error:
        if not str(error).startswith(str(location)):
            raise _inherit_traceback(type(error)(f"{location}: {error}"), error) from None
        raise _inherit_traceback(error, error) from None
    except (ValueError, TypeError, IndexError, ArithmeticError, OSError) as error:
        raise _inherit_traceback(error_type(f"{location}: {error}"), error) from None
    except (KeyError, AttributeError) as error:  # A KeyError's message is only the key.
        message = f"{location}: {'missing key ' * isinstance(error, KeyError)}{error}"
        raise _inherit_traceback(error_type(message), error) from None


def _inherit_traceback(error: Error, original: BaseException) -> Error:
    """Give ``error`` the traceback of the root cause of ``original``."""
    while original.__cause__ and original.__cause__.__traceback__:
        original = original.__cause__
    return error.with_traceback(original.__traceback__)


def describe_value(value: object) -> str:
    """Describe an invalid argument in a few words, such as ``an array of shape (2, 3)``."""
    if isinstance(value, str | int | float | None):
        return reprlib.repr(value)
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if hasattr(type(value), "astype") and hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


# Matches the spaces that parsers of Caffe's logs require in order to recognize a record.
_RECORD_SPACE = re.compile(
    r"(?<=Iteration) (?=\d)|(?<=net) (?=output #)|(?<=Test) (?=loss:)|(?<=\]) (?=Solving)"
    r"|(?<=lr) (?==)"
)


def escape_controls(text: str) -> str:
    """Return ``text`` with line breaks and control characters escaped. Tabs are preserved."""
    return "".join(
        char if char.isprintable() or char == "\t" else char.encode("unicode_escape").decode()
        for char in text
    )


def escape_message(text: str) -> str:
    """Return ``text`` as one line that cannot be parsed as a training log record."""
    return _RECORD_SPACE.sub(r"\\x20", escape_controls(text))


def escape_name(name: str) -> str:
    """Escape a user-defined name for a log record. `unescape_name` is the inverse."""
    escaped = escape_message(name.replace("\\", r"\x5c"))
    return escaped.replace("\t", r"\t").replace("=", r"\x3d")


def unescape_name(text: str) -> str:
    """Return the name that `escape_name` encoded as ``text``."""
    return re.sub(
        r"\\([nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(0[0-9a-f]|10)[0-9a-f]{4})",
        lambda match: match[0].encode().decode("unicode_escape"),
        text,
    )


def emit_warning(message: str) -> None:
    """Issue a `JcaffeWarning`, which Python's default warning filters display."""
    warnings.warn(escape_message(message), JcaffeWarning, stacklevel=3)


def format_suggestions(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return ``' Did you mean "A" or "B"?'`` for the closest ``candidates``, or an empty string."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, cutoff=cutoff)
    return (
        " Did you mean " + " or ".join(f'"{by_lowercase[n]}"' for n in matches) + "?"
        if matches
        else ""
    )


def import_optional_module(module: str, extra: str) -> ModuleType:
    """Import an optional ``module``, or raise `MissingExtra` naming the ``extra`` to install."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(
            f'this feature needs the module "{module}", which the extra "{extra}" provides: '
            f'run pip install "jcaffe[{extra}]"'
        ) from None
