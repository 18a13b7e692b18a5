from pathlib import Path

import numpy as np
import pytest

from jcaffe.data import from_image_list
from jcaffe.errors import DataError
from tests.support.datasets import concatenate_batches, generate_images, write_image_list


@pytest.mark.parametrize(
    "text",
    [
        "é 0.png 0\né 1.png 1",
        "\ufeffé 0.png 0\r\né 1.png 1\r\n",
        "é 0.png 0\ré 1.png 1\r",
        "\né 0.png\t0  \n\n  é 1.png   +1\t\n\n",
        "é 0.png 0.0\né 1.png 01.00\n",
    ],
)
def test_list_accepts_bom_line_ending_and_whitespace_variants(text):
    images = generate_images(2)
    write_image_list(images, pattern="é {}.png")
    Path("list.txt").write_bytes(text.encode())
    np.testing.assert_equal(next(from_image_list("list.txt", 3)), (images[[0, 1, 0]], [0, 1, 0]))


@pytest.mark.parametrize(
    "line", ["a.png 0.9", "a.png cat", "a.png", "7", "a.png,1", "a 3000000000"]
)
def test_invalid_label_error_includes_line_number(line):
    Path("list.txt").write_text(f"a.png 1\n\n{line}\n")
    with pytest.raises(DataError, match=r"list.txt:3: .*integer label"):
        from_image_list("list.txt", 1)


@pytest.mark.parametrize("corruption", ["missing", "empty", "truncated", "size"])
@pytest.mark.parametrize("extension", ["png", "jpg"])
def test_invalid_image_error_includes_line_number(corruption, extension):
    images = list(generate_images(3, (3, 80, 90)))
    if corruption == "size":
        images[2] = images[2][:, 1:]
    write_image_list(images, pattern="{}." + extension)
    invalid_file = Path(f"2.{extension}")
    if corruption == "missing":
        invalid_file.unlink()
    elif corruption != "size":
        invalid_file.write_bytes(
            invalid_file.read_bytes()[: 100 if corruption == "truncated" else 0]
        )
    with pytest.raises(DataError, match=r"list.txt:3: .*(2\.(png|jpg)|79, 90)"):
        next(from_image_list("list.txt", 3))


def test_shuffle_differs_per_epoch_and_rand_skip_is_bounded():
    write_image_list(generate_images(8))
    epochs = concatenate_batches(from_image_list("list.txt", 6, shuffle=True), 4)[1].reshape(3, 8)
    assert (np.sort(epochs) == np.arange(8)).all() and len(set(map(tuple, epochs))) == 3
    first_labels = {
        next(from_image_list("list.txt", 1, rand_skip=3, seed=s))[1][0] for s in range(20)
    }
    assert first_labels == {0, 1, 2}
