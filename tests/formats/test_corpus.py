"""Tests on the corpus of third-party files, where it is available."""

import csv

from jcaffe import formats
from jcaffe.errors import FormatError


def list_corpus_files(shared, *kinds):
    with open(shared / "corpus/manifest.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]
    assert rows
    return [(shared / "corpus" / row["path"], row["non_stock"]) for row in rows]


def test_every_net_parses_and_upgrade_preserves_it(shared, tmp_path):
    for path, non_stock in list_corpus_files(shared, "deploy", "train"):
        net = formats.read_net(path)
        assert net.layer, path
        if non_stock == "-":
            assert [layer.parse_error for layer in net.layer if layer.parse_error] == [], path
        if formats.upgrade_file(path, tmp_path / "new"):
            assert formats.read_net(tmp_path / "new") == net, path


def test_solver_parses_or_error_names_fork(shared):
    for path, non_stock in list_corpus_files(shared, "solver"):
        try:
            assert formats.read_solver(path).base_lr > 0, path
        except FormatError as error:
            assert non_stock != "-", error
            assert "It comes from the fork" in str(error)


def test_every_binary_file_is_read(shared, tmp_path):
    def read_blob_bytes(path):
        layers = formats.read_weights(path)
        return [(layer.name, blob.data.tobytes()) for layer in layers for blob in layer.blobs]

    for path, _ in list_corpus_files(shared, "weights"):
        formats.upgrade_file(path, tmp_path / "new")
        assert read_blob_bytes(tmp_path / "new") == read_blob_bytes(path) != [], path
    for path, _ in list_corpus_files(shared, "state"):
        assert f"_iter_{formats.read_solver_state(path).iter}." in path.name
    for path, _ in list_corpus_files(shared, "mean"):
        assert path.suffix == ".npy" or formats.read_blob(path).shape[:2] == (1, 3)
