"""Detects a file's type from its first bytes, to explain why it could not be read."""

import codecs
import re

HEAD_BYTES = 2**14
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

NET = "a net's prototxt"
SOLVER = "a solver's prototxt"
WEIGHTS = "a weights file (.caffemodel)"
STATE = "a solver state (.solverstate)"
BLOB = "a blob such as a mean (.binaryproto)"
HDF5 = "an HDF5 file"
TEXT = "text"
EMPTY = "an empty file"
BINARY = "binary data"
_LFS = "a Git LFS pointer"
_ANNEX = "a git-annex pointer"
_HTML = "an HTML page"
_ARCHIVE = "a compressed archive"
_UTF16_TEXT = "UTF-16 text"

# The more general type that `detect_file_type` may return for a valid file of each type.
GENERIC_TYPES = {NET: TEXT, SOLVER: TEXT, WEIGHTS: HDF5, STATE: HDF5}

_ADVICE = {
    _LFS: 'Run "git lfs pull" to fetch the real file.',
    _ANNEX: 'Run "git annex get" to fetch the real file.',
    _HTML: "A download saved the web page instead of the file; download the raw file.",
    _ARCHIVE: "Extract it first.",
    _UTF16_TEXT: "Save it as UTF-8.",
}
_SWAPPED_ADVICE = "Are the net and the weights swapped?"

_SIGNATURES = {
    EMPTY: rb"(\xef\xbb\xbf)?\s*\Z",
    _LFS: rb"version https://git-lfs",
    _ANNEX: rb"[./]*(git/)?annex/objects/",
    _HTML: rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|script|\?xml)",
    _ARCHIVE: rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a",
    _UTF16_TEXT: rb"\xff\xfe|\xfe\xff|([ -~\s]\x00){8}|(\x00[ -~\s]){8}",
    HDF5: re.escape(HDF5_SIGNATURE),
    "a NumPy array (.npy)": rb"\x93NUMPY",
    "an image": rb"\xff\xd8\xff|\x89PNG",
}
# The first fields of each message, as protobuf writes them.
_VARINT = rb"[\x80-\xff]*[\x00-\x7f]"
_BINARY_PREFIXES = {
    WEIGHTS: rb"(?s)\n.{1,256}?(\xa2\x06|\x12|\x1a)|\xa2\x06|\x12|\x1a",
    STATE: rb"\x08" + _VARINT + rb"[\x12\x1a\x20]",
    BLOB: rb"\x08" + _VARINT + rb"\x10|[\x2a\x3a\x42]",
}
_TEXT_FIELDS = {
    SOLVER: rb"(?m)^[ \t]*(base_lr|lr_policy|(train_)?net(_param)?|test_iter|solver_type)\s*[:{]",
    NET: rb"(?m)^[^#\n]*?\b(layers?[ \t:]*\s{0,2}\{|input_dim[ \t]*:)",
    "a detector's label map": rb"(?m)^[ \t]*item\s*\{",
}


def detect_file_type(head: bytes) -> str:
    """Return the type of the file that starts with ``head``."""
    for file_type, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return file_type
    if re.search(rb"[\x00-\x08\x10-\x19]", head):
        return next((k for k, start in _BINARY_PREFIXES.items() if re.match(start, head)), BINARY)
    lines = head.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
    return next(
        (file_type for file_type, field in _TEXT_FIELDS.items() if re.search(field, lines)), TEXT
    )


def format_file_type_error(found: str, expected: str) -> str:
    """Return the error message for a file of type ``found`` instead of ``expected``."""
    advice = _SWAPPED_ADVICE if {found, expected} == {NET, WEIGHTS} else _ADVICE.get(found, "")
    return f"this is {found}, not {expected}. {advice}".strip()
