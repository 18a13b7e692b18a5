import os

import pytest

from jcaffe.cli import main
from jcaffe.formats import read_net

LEGACY_NET = "layers { type: RELU }\nlayers { type: MYMAXOUT }\nlayers { type: SPARKLE }\n"


@pytest.fixture(autouse=True)
def legacy_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text(LEGACY_NET)
    return tmp_path / "old"


def test_v1_types_resolve_to_registered_names(legacy_file):
    assert main(["upgrade", "old", "new"]) == 0
    assert [layer.type for layer in read_net("new").layer] == ["ReLU", "MyMaxout", "SPARKLE"]
    assert legacy_file.read_text() == LEGACY_NET


def test_input_is_replaced_only_with_in_place_flag(legacy_file, capsys):
    os.symlink("old", "link")
    assert main(["upgrade", "old", "link"]) == 1
    assert "--in-place" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["upgrade", "old"])
    assert legacy_file.read_text() == LEGACY_NET

    assert main(["upgrade", "old", "--in-place"]) == 0
    assert "layers" not in legacy_file.read_text()


def test_current_format_file_is_copied_unchanged(legacy_file, capsys):
    legacy_file.write_bytes(b'# \xe9\r\nlayer{type:"ReLU"}')
    assert main(["upgrade", "old", "new"]) == 0
    assert "already" in capsys.readouterr().out
    assert legacy_file.with_name("new").read_bytes() == legacy_file.read_bytes()


def test_invalid_file_prints_one_error_message(legacy_file, capsys):
    legacy_file.write_text("<html></html>")
    assert main(["upgrade", "old", "new"]) == 1
    assert "old: this is an HTML page" in capsys.readouterr().err
    assert os.listdir() == ["old"]
