"""Sphinx configuration of the documentation site. Build it from the repository root with

    python -m sphinx -W -c docs/site . build/site

The source directory is the repository root, so relative links work both on the site and in a
checkout.
"""

import re
from pathlib import Path

from sphinx import addnodes

import jcaffe

project = html_title = "jcaffe"
release = jcaffe.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
]

root_doc = "README"
include_patterns = ["*.md", "docs/**", "notebooks/README.md", "jcaffe/sample/README.md"]
exclude_patterns = ["docs/site/**"]
templates_path = [str(Path(__file__).with_name("templates"))]
myst_heading_anchors = 4

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_additional_pages = {"index": "redirect.html"}
html_show_copyright = False


def add_navigation(app, docname, source):
    """Append the table of contents to the README: its table of pages, then all other pages."""
    if docname != root_doc:
        return
    listed_pages = re.findall(r"^\| \[[^]]+\]\(([^)#]+)\.md\)", source[0], re.MULTILINE)
    entries = [*listed_pages, "docs/*", "notebooks/README", "*", "jcaffe/sample/README"]
    # A site has no directory listings, so the link to the directory leads to its README.
    text = source[0].replace("](notebooks)", "](notebooks/README.md)")
    source[0] = "\n".join([text, "```{toctree}", ":hidden:", ":glob:", "", *entries, "```"])


def disable_suffix_matching(app, doctree):
    """Resolve references by exact name, or the annotation ``type`` would link to ``Layer.type``."""
    for reference in doctree.findall(addnodes.pending_xref):
        reference.delattr("refspecific")


def protect_attribute_summary(app, object_type, name, value, options, lines):
    """Prepend an empty type, or Napoleon parses a summary with a colon as ``type: text``."""
    if object_type in ("attribute", "data", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def setup(app):
    app.connect("autodoc-process-docstring", protect_attribute_summary, priority=0)
    app.connect("doctree-read", disable_suffix_matching)
    app.connect("source-read", add_navigation)
