"""Executes notebooks in a new kernel each, and stores their outputs in place.

Usage: python notebooks/update_outputs.py notebooks/*.ipynb
"""

import sys
from pathlib import Path

import nbclient
import nbformat


def update_outputs(path: Path) -> None:
    """Execute the notebook at ``path`` from its directory, and overwrite it."""
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), record_timing=False, coalesce_streams=True)
    notebook.metadata.language_info = {"name": "python"}  # Omits the interpreter's version.
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        update_outputs(Path(argument))
