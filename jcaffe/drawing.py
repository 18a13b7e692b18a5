"""Draws a net with Graphviz: a box for each layer, and an arrow for each blob that it reads."""

import base64
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jcaffe._utils.tables import escape_nonprintable
from jcaffe.errors import Error
from jcaffe.formats.files import FilePath, write_atomically
from jcaffe.graph import Node, Plan
from jcaffe.graph.phase_rules import is_layer_included
from jcaffe.schema import NetParameter, NetState

MAX_INLINE_LAYERS = 600  # Graphviz is too slow on larger nets, so a notebook shows the table.

_FILL_COLORS = {"data": "#e3e3e3", "loss": "#fbd5cf", "trainable": "#cfe2fb", "other": "#fdf3d0"}


class Box(NamedTuple):
    """A layer's node in the drawing. ``shapes`` has one entry per top, or is empty if unknown."""

    name: str
    type: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    shapes: Sequence[tuple[int, ...]] = ()
    role: str = "other"


def create_boxes(plan: Plan) -> list[Box]:
    """Return a `Box` for each layer of ``plan``, with the blob names from the prototxt."""
    return [
        Box(
            node.name,
            node.spec.type,
            node.spec.bottom,
            node.spec.top,
            [plan.shapes[top] for top in node.tops],
            _get_role(node),
        )
        for node in plan.nodes
    ]


def _get_role(node: Node) -> str:
    if node.layer.data:
        return "data"
    return "loss" if any(node.loss_weights) else "trainable" if node.parameter_refs else "other"


def create_definition_boxes(net: NetParameter, state: NetState | None) -> list[Box]:
    """Return a `Box`, without shapes, for each layer that ``state`` selects (None selects all).

    This requires neither the layers' implementations nor their data sources.
    """
    return [
        Box(spec.name, spec.type, spec.bottom, spec.top, role="other" if spec.bottom else "data")
        for spec in net.layer
        if state is None or is_layer_included(spec, state)
    ]


def to_dot(layers: Iterable[Box], rankdir: str = "TB") -> str:
    """Return the graph of ``layers`` in the DOT language."""
    if rankdir not in ("TB", "BT", "LR", "RL"):
        raise Error(f'rankdir must be TB, BT, LR or RL, got "{rankdir}"')
    lines = [
        "digraph net {",
        f'graph [rankdir={rankdir}, ranksep=0.25, nodesep=0.3, bgcolor="white"];',
        'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, height=0.3];',
        'edge [fontname=Helvetica, fontsize=9, color="#666666", arrowsize=0.7];',
    ]
    producers: dict[str, tuple[int, str]] = {}
    unconsumed_tops: dict[str, None] = {}
    for index, box in enumerate(layers):
        label = _format_label(box.name, box.type)
        lines.append(f'n{index} [label={label}, fillcolor="{_FILL_COLORS[box.role]}"];')
        for bottom in box.bottoms:
            if bottom in producers:
                unconsumed_tops.pop(bottom, None)
                lines.append(f"n{producers[bottom][0]} -> n{index} [label={producers[bottom][1]}];")
        for i, top in enumerate(box.tops):
            shape = " \N{MULTIPLICATION SIGN} ".join(map(str, box.shapes[i])) if box.shapes else ""
            producers[top], unconsumed_tops[top] = (index, _format_label(f"  {top}  {shape}")), None
    for index, top in enumerate(unconsumed_tops):
        lines.append(f"out{index} [shape=point, height=0.06];")
        lines.append(f"n{producers[top][0]} -> out{index} [label={producers[top][1]}];")
    return "\n".join([*lines, "}", ""])


def _format_label(*rows: str) -> str:
    """Return a quoted DOT label, with backslashes, quotes and HTML entities escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(escape_nonprintable(row).translate(escapes) for row in rows) + '"'


def render_graph(dot: str, output_format: str) -> bytes:
    """Render ``dot`` in ``output_format``: "svg", "png", or another Graphviz format."""
    if output_format in ("dot", "gv", "raw"):
        return dot.encode()
    if shutil.which("dot") is None:
        raise Error(
            f'drawing {output_format.upper()} requires Graphviz\'s "dot" program. Install it '
            "(apt install graphviz, brew install graphviz, or conda install graphviz), "
            "or write a .dot file"
        )
    process = subprocess.run(["dot", f"-T{output_format}"], input=dot.encode(), capture_output=True)
    if process.returncode:
        raise Error(f"Graphviz failed: {process.stderr.decode(errors='replace').strip()}")
    return process.stdout


def write_graph(dot: str, path: FilePath) -> None:
    """Render ``dot`` to ``path``, in the format that its extension specifies."""
    output_format = Path(path).suffix[1:].lower()
    if not output_format:
        raise Error(f"{path}: the file name needs a format extension, such as .svg, .png or .dot")
    content = render_graph(dot, output_format)
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def render_html(plan: Plan) -> str | None:
    """Return an HTML image of ``plan``, or None without Graphviz or above `MAX_INLINE_LAYERS`."""
    if shutil.which("dot") is None or len(plan.nodes) > MAX_INLINE_LAYERS:
        return None
    svg = base64.b64encode(render_graph(to_dot(create_boxes(plan)), "svg")).decode()
    return f'<img alt="The graph of the net" src="data:image/svg+xml;base64,{svg}">'
