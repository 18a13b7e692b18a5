"""Repairs files that Caffe reads but ``cv2.imdecode`` rejects, and diagnoses other failures."""

import re

from jcaffe.formats import file_types

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"(?s)RIFF....WEBP",
    "PNM": rb"P[1-7]\s",
    "GIF": rb"GIF8",
}
_JPEG_END_MARKER = b"\xff\xd9"
# The chunks that affect the decoded pixels.
_PNG_PIXEL_CHUNKS = b"IHDR PLTE tRNS gAMA cHRM sRGB iCCP sBIT eXIf IDAT IEND".split()


def repair_image(content: bytes) -> bytes | None:
    """Return a file that decodes to Caffe's pixels for ``content``, or None if unrepairable."""
    format_name = identify_format(content)
    if format_name == "JPEG":
        # Caffe calls `imread`, for which libjpeg reads end markers past the end of a file.
        return content + _JPEG_END_MARKER * 512
    # libpng skips metadata that is large or malformed, but recent OpenCV versions reject it.
    return _strip_png_metadata(content) if format_name == "PNG" else None


def explain_failure(content: bytes) -> str:
    """Return the reason why ``content`` cannot be decoded."""
    if format_name := identify_format(content):
        return (
            f"its {len(content):,} bytes are a {format_name} file that is truncated, corrupt, or "
            "of a variant that OpenCV does not support"
        )
    file_type = file_types.detect_file_type(content[: file_types.HEAD_BYTES])
    if file_type in (file_types.BINARY, file_types.WEIGHTS, file_types.STATE, file_types.BLOB):
        return f"it starts with {content[:12]!r}, which is not a supported image signature"
    return file_types.format_file_type_error(file_type, "an image").removesuffix(".")


def identify_format(content: bytes) -> str | None:
    """Return the name of the format whose signature ``content`` starts with, or None."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, content)), None)


def _strip_png_metadata(content: bytes) -> bytes:
    parts, start = [content[:8]], 8
    while start < len(content):
        # A chunk has a length, a type, its data and a checksum.
        end = start + 12 + int.from_bytes(content[start : start + 4], "big")
        if content[start + 4 : start + 8] in _PNG_PIXEL_CHUNKS:
            parts.append(content[start:end])
        start = end
    return b"".join(parts)
