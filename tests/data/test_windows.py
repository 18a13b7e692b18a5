from pathlib import Path

import numpy as np
import pytest

from jcaffe.data import Transform, from_windows
from jcaffe.errors import DataError
from tests.support.datasets import generate_images, write_window_file

IMAGE = generate_images(1, (3, 12, 14))[0]
FOREGROUND, BACKGROUND = (2, 0.5, 1, 2, 6, 7), (5, 0.2, 8, 0, 13, 5)


def test_background_precedes_foreground_and_intermediate_overlaps_are_excluded():
    source = write_window_file(IMAGE, [FOREGROUND, BACKGROUND, (9, 0.4, 0, 0, 3, 3)])
    transform = Transform(crop_size=6, mean=1, scale=2)
    images, labels = next(from_windows(source, 11, transform, bg_threshold=0.3))
    assert labels.tolist() == [0] * 9 + [2] * 2
    expected = [IMAGE[:, 0:6, 8:14]] * 9 + [IMAGE[:, 2:8, 1:7]] * 2
    np.testing.assert_equal(images, (np.array(expected, float) - 1) * 2)


def test_context_outside_image_is_zero_after_mean_subtraction():
    source = write_window_file(np.full_like(IMAGE, 9), [(1, 1, 0, 0, 5, 5), BACKGROUND])
    stream = from_windows(source, 1, Transform(crop_size=10, mean=2), fg_fraction=1, context_pad=2)
    expected = np.pad(np.full((8, 8), 7), (2, 0))
    np.testing.assert_equal(next(stream)[0][0, 0], expected)


@pytest.mark.parametrize(
    "windows, message",
    [
        ([FOREGROUND], "below bg_threshold"),
        ([BACKGROUND], "reaches fg_threshold"),
        ([BACKGROUND, (0, 0.9, 1, 1, 2, 2)], "windows.txt:6: .*label above 0"),
        ([FOREGROUND, (0, 0, 8, 0, 14, 5)], "windows.txt:6: .*outside the image"),
        ([FOREGROUND, (0, 0, 8, 0, 7, 5)], "windows.txt:6: .*outside the image"),
        ([FOREGROUND, (0, 0, 8, 0.5, 9, 5)], "windows.txt:6: y1 must be an integer"),
        (
            [FOREGROUND, (0, "0,1", 8, 0, 9, 5)],
            "windows.txt:6: overlap must be a number, not '0,1'",
        ),
        ([FOREGROUND, (0, 0, 8)], "windows.txt:6: unexpected end of file"),
    ],
)
def test_invalid_windows_raise(windows, message):
    with pytest.raises(DataError, match=message):
        next(from_windows(write_window_file(IMAGE, windows), 4, Transform(crop_size=6)))


def test_missing_image_error_includes_line_number():
    source = write_window_file(IMAGE, [FOREGROUND, BACKGROUND])
    Path("scene0.png").unlink()
    with pytest.raises(DataError, match=r"windows.txt:6: .*scene0.png"):
        next(from_windows(source, 4, Transform(crop_size=6)))
