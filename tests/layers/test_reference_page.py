"""docs/layers.md and the list of fork layers are consistent with the registry."""

import inspect
import re

from docs import generate_layers
from jcaffe import formats, registry
from tests.layers.cases import list_built_in_layers


def test_layer_reference_is_up_to_date():
    is_current = generate_layers.PAGE.read_text(encoding="utf-8") == generate_layers.render_page()
    assert is_current, "run: python -m docs.generate_layers"


def test_layer_reference_describes_every_built_in_type():
    page = generate_layers.render_page()
    for name in registry.list_types():
        if registry.list_variants(name)[0].forward.__module__.startswith("jcaffe."):
            assert f"### {name}\n" in page or f"`{name}`" in page
    assert [
        layer.type for layer in list_built_in_layers() if not inspect.getdoc(layer.forward)
    ] == []


def test_forks_page_lists_every_fork_layer():
    words = set(re.findall(r"\w+", generate_layers.PAGE.with_name("forks.md").read_text("utf-8")))
    fork_types = {
        layer.type
        for layer in list_built_in_layers()
        if "forks" in generate_layers.get_group_title(layer)
    }
    assert fork_types - words == {"MyMaxout"}  # It is from a tutorial.


def test_built_in_types_are_not_listed_as_unsupported():
    assert [name for name in registry.list_types() if formats.find_fork(name)] == []
