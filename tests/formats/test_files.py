import gzip
import os

import numpy as np
import pytest

from jcaffe import formats
from jcaffe.errors import FormatError
from jcaffe.formats import SolverState, StoredBlob, StoredLayer, create_atomic_path

NET = 'name: "n"\nlayer { name: "r" type: "ReLU" }\n'
READERS = {
    "net": formats.read_net,
    "solver": formats.read_solver,
    "weights": formats.read_weights,
    "state": formats.read_solver_state,
    "mean": formats.read_blob,
}
EXPECTED_ERRORS = {
    "net": "this is a net's prototxt",
    "solver": "this is a solver's prototxt",
    "weights": "this is a weights file",
    "state": "this is a solver state",
    "mean": "this is a blob such as a mean",
    "weights.h5": "this is (an HDF5|a weights) file",
    "state.h5": "this is (an HDF5 file|a solver state)",
    "pointer": "this is a Git LFS pointer.*git lfs pull",
    "labels": "this is a detector's label map",
    "page": "this is an HTML page",
    "archive": "this is a compressed archive",
    "utf16": "this is UTF-16 text.*Save it as UTF-8",
    "empty": "this is an empty file",
    "absent": "No such file",
    "directory": "Is a directory",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    blobs = [StoredBlob(np.ones((4, 5), "f4"))]
    for suffix in ("", ".h5"):
        formats.write_weights(directory / f"weights{suffix}", [StoredLayer("f", blobs)], "n")
        formats.write_solver_state(directory / f"state{suffix}", SolverState(5, "w", blobs))
    formats.write_blob(directory / "mean", np.ones((3, 4, 5), "f4"), legacy=True)
    (directory / "net").write_text(NET)
    (directory / "solver").write_text('net: "net"\nbase_lr: 0.1\n')
    (directory / "labels").write_text('item {\n  name: "cat"\n  label: 1\n}\n')
    (directory / "pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 3\n")
    (directory / "page").write_text("\n\n<!DOCTYPE html>\n<html><style>a { b: c }</style></html>")
    (directory / "archive").write_bytes(gzip.compress(NET.encode()))
    (directory / "utf16").write_text(NET, "utf-16")
    (directory / "empty").touch()
    (directory / "directory").mkdir()
    return directory


@pytest.mark.parametrize("file_type", READERS)
def test_error_names_detected_file_type(file_type, files):
    for name, expected in EXPECTED_ERRORS.items():
        if name.removesuffix(".h5") == file_type:
            READERS[file_type](files / name)
        else:
            with pytest.raises(FormatError, match=f"{name}: {expected}"):
                READERS[file_type](files / name)


@pytest.mark.parametrize("name", ["weights", "state", "mean", "weights.h5", "state.h5"])
def test_truncated_file_is_rejected(name, files, tmp_path):
    content = (files / name).read_bytes()
    for size in (len(content) // 2, len(content) - 9):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(FormatError, match=f"{name}: .*truncated.*{size}"):
            READERS[name.removesuffix(".h5")](tmp_path / name)


def test_legacy_mean_has_four_axes(files):
    np.testing.assert_array_equal(formats.read_blob(files / "mean"), np.ones((1, 3, 4, 5)))


def test_read_text_handles_bom_crlf_and_invalid_utf8(tmp_path):
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfa b.png 1\r\n\xc3\xa9.png 2\r\n\xe9.png 3")
    lines = formats.read_text(tmp_path / "list").split("\n")
    assert lines[:2] == ["a b.png 1", "é.png 2"]
    assert os.fsencode(lines[2]) == b"\xe9.png 3"


@pytest.mark.parametrize("name", ["pointer", "page", "utf16", "weights.h5", "absent"])
def test_read_text_rejects_other_file_types(name, files):
    with pytest.raises(FormatError, match=EXPECTED_ERRORS[name]):
        formats.read_text(files / name)


def test_failed_write_preserves_existing_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), create_atomic_path(path) as temporary:
        temporary.write_text("half")
        assert temporary.name.startswith(".")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "old")


def test_atomic_write_preserves_symlink_and_permissions(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with create_atomic_path(link) as temporary:
        temporary.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


def test_error_names_missing_directory(tmp_path):
    with pytest.raises(FormatError, match=r"the directory .*missing does not exist"):
        formats.write_weights(tmp_path / "missing/w.h5", [])
