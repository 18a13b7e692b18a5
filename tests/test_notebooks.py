"""Each notebook runs from its directory and is stored with the expected output."""

import re
import shutil

import pytest

from tests.conftest import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("matplotlib")

# (minimum image count, patterns that the text output must match)
EXPECTED = {
    "1_train_lenet": (4, [r"'accuracy': 0\.[89]"]),
    "2_a_new_layer": (1, [r"\[\[5\., 4\.\]\]", "The gradients agree", r"relu1 +GroupMax"]),
    "3_cross_checking": (0, [r"silu +SiLU .* FAILED", r"(?m)^True$", r"hand \[\[1\. 0\. "]),
    "4_your_own_loop": (1, [r"step 40: loss 0\.", r"(?s)one device: (\d\.\d{3}).*devices: \1"]),
    "5_a_trained_model": (1, [r"accuracy: 0\.99", r"Flax model: (0\.0e\+00|\d\.\de-0[4-9])"]),
    "6_attention": (
        2,
        [r"elements are wrong", "The gradients agree", r"100, .*accuracy = (1|0\.9[5-9])"],
    ),
    "7_net_surgery": (
        2,
        [r"\(1, 10, 1, 22\)", r"30, .*accuracy = 0\.[89]", r"conv2: .* 0\.000\nip1: .* 0\.0*[1-9]"],
    ),
}
MAX_FILE_BYTES = 250_000
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<])/[\w.-]+/[\w.-]+|\b[A-Z]:\\")

parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


def assert_expected_outputs(notebook, name):
    """Check the outputs against `EXPECTED`, and return their text."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    min_image_count, patterns = EXPECTED[name]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= min_image_count
    for pattern in patterns:
        assert re.search(pattern, text), f"{pattern} is not in:\n{text}"
    assert "Warning" not in text
    return text


@parametrize_notebooks
def test_notebook_produces_expected_output(path, workdir):
    notebook_directory = shutil.copytree(path.parent, workdir / "notebooks")
    initial_paths = set(workdir.rglob("*"))
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(notebook_directory), timeout=300)
    assert_expected_outputs(notebook, path.stem)
    assert set(workdir.rglob("*")) == initial_paths


@pytest.mark.fast
@parametrize_notebooks
def test_notebook_is_stored_with_portable_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not ABSOLUTE_PATH.findall(assert_expected_outputs(notebook, path.stem))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert output.get("data", {}).keys() <= {"text/plain", "text/html", "image/png"}
    assert path.stat().st_size < MAX_FILE_BYTES
