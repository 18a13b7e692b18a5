"""`check_overwrite` compares file identity, not path strings."""

import os
from pathlib import Path

import pytest

from jcaffe.errors import FormatError
from jcaffe.formats import check_overwrite


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("db").mkdir()
    Path("db/data").write_text("records")
    Path("symlink").symlink_to("db/data")
    Path("linked_directory").symlink_to("db")
    os.link("db/data", "hard_link")


@pytest.mark.parametrize("source", ["db", "db/data", "symlink"])
@pytest.mark.parametrize(
    "output",
    ["./db/../db/data", "absent/../db/data", "symlink", "linked_directory/data", "hard_link"],
)
def test_every_alias_of_an_input_is_rejected(source, output):
    with pytest.raises(FormatError, match=f"^{output}: .*overwrite the input {source}"):
        check_overwrite([None, "new", output], [None, "absent", source])


def test_imported_module_is_an_input():
    with pytest.raises(FormatError, match="overwrite the input"):
        check_overwrite([pytest.__file__], [])


def test_inputs_are_listed_only_if_an_output_exists():
    inputs = iter(["db"])
    check_overwrite(["new"], inputs)
    assert list(inputs) == ["db"]
    Path("copy").write_text("records")
    check_overwrite(["copy"], ["db"])
