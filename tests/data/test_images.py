"""Unusual image files decode to Caffe's pixels, and errors state the cause."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from jcaffe import Net
from jcaffe.data import images
from jcaffe.errors import DataError, JcaffeWarning
from tests.support.datasets import format_data_layer, generate_images

cv2 = pytest.importorskip("cv2")

IMAGE = generate_images(1, (40, 56, 3))[0]


def encode_image(extension, image=IMAGE, *options):
    return cv2.imencode(extension, image, list(options))[1].tobytes()


def make_png_chunk(chunk_type, content):
    body = chunk_type + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def make_unusual_files():
    # Gray, because JPEG libraries differ in how they upsample colour.
    jpeg, png = encode_image(".jpg", IMAGE[..., 0]), encode_image(".png")
    progressive = encode_image(".jpg", IMAGE[..., 0], cv2.IMWRITE_JPEG_PROGRESSIVE, 1)
    orientation = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, 3, 0, 0)
    exif = b"\xff\xe1" + struct.pack(">H", len(orientation) + 2) + orientation
    palette_chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 56, 40, 8, 3, 0, 0, 0),
        b"PLTE": IMAGE.tobytes()[:768],
        b"tRNS": b"\0\x80",
        b"IDAT": zlib.compress(np.pad(IMAGE[..., 0], ((0, 0), (1, 0))).tobytes()),
        b"IEND": b"",
    }
    image_16_bit = IMAGE.astype(np.uint16) * 251
    return {
        "no end marker.jpg": jpeg[:-2],
        "truncated.jpg": jpeg[: len(jpeg) // 2],
        "progressive, no end marker.jpg": progressive[:-2],
        "trailing bytes.jpg": jpeg + b"more",
        "upside down.jpg": jpeg[:2] + exif + jpeg[2:],
        "large metadata.png": png[:33] + make_png_chunk(b"prVw", bytes(9 * 10**6)) + png[33:],
        "bad background.png": png[:33] + make_png_chunk(b"bKGD", bytes(3)) + png[33:],
        "palette.png": png[:8] + b"".join(make_png_chunk(*x) for x in palette_chunks.items()),
        "wrong extension.jpg": png,
        "größe 图.png": png,
        **{f"16 bits{x}": encode_image(x, image_16_bit) for x in (".png", ".tif", ".ppm")},
        **{f"plain{x}": encode_image(x) for x in (".bmp", ".tif", ".ppm", ".webp")},
    }


@pytest.mark.filterwarnings("ignore:.*truncated JPEG")
def test_unusual_files_match_caffe_pixels(caffe):
    files = make_unusual_files()
    for name, content in files.items():
        Path(name).write_bytes(content)
    Path("list.txt").write_text("".join(f"{name} 0\n" for name in files), "utf-8")
    text = format_data_layer("ImageData", f'source: "list.txt" batch_size: {len(files)}')
    Path("net.prototxt").write_text(text)
    expected = caffe.run_python("""
        net = caffe.Net("net.prototxt", caffe.TEST)
        result = net.forward()["data"]""")
    with Net.from_string(text).batches() as batches:
        for name, actual, reference in zip(files, next(batches)["data"], expected, strict=True):
            np.testing.assert_array_equal(actual, reference, name)


def test_truncated_jpeg_warning_includes_file_name():
    with pytest.warns(JcaffeWarning, match="a.jpg is a truncated JPEG"):
        assert images.decode_image(encode_image(".jpg")[:-500], True, "a.jpg").shape == IMAGE.shape


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "it is empty"),
        (encode_image(".png")[:3000], "3,000 bytes are a PNG file that is truncated"),
        (encode_image(".jpg")[:100], "100 bytes are a JPEG file that is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html><body>404</body></html>", "an HTML page"),
        (b"\0\0\0\x18ftypheic", "ftypheic', which is not a supported image"),
        (b"P5 40000 40000 255\n" + bytes(99), "MAX_IMAGE_PIXELS"),
    ],
    ids=["empty", "PNG", "JPEG", "Git LFS", "HTML", "HEIC", "too large"],
)
def test_decode_error_states_cause(content, cause):
    with pytest.raises(DataError, match=f"a.jpg cannot be decoded: .*{cause}"):
        images.decode_image(content, True, "a.jpg")
