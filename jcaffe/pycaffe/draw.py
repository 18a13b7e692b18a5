"""``caffe.draw``: renders a ``NetParameter``, even one with unsupported layer types."""

from typing import Any

from jcaffe import drawing, formats
from jcaffe.errors import import_optional_module
from jcaffe.graph.phase_rules import is_layer_included
from jcaffe.schema import NetState


def _build_dot(caffe_net: Any, rankdir: str, phase: int | None) -> str:
    specs = formats.net_from_proto(caffe_net).layer
    if phase is not None:
        state = NetState(phase="TEST" if phase else "TRAIN")
        specs = tuple(spec for spec in specs if is_layer_included(spec, state))
    boxes = (
        drawing.Box(
            spec.name, spec.type, spec.bottom, spec.top, role="other" if spec.bottom else "data"
        )
        for spec in specs
    )
    return drawing.to_dot(boxes, rankdir)


def get_pydot_graph(
    caffe_net: Any,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """Return the net's graph as a ``pydot.Dot``."""
    return import_optional_module("pydot", "plot").graph_from_dot_data(
        _build_dot(caffe_net, rankdir, phase)
    )[0]


def draw_net(
    caffe_net: Any,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """Render the net in the format ``ext``. If ``phase`` is set, draw only that phase's layers."""
    return drawing.render_graph(_build_dot(caffe_net, rankdir, phase), ext)


def draw_net_to_file(
    caffe_net: Any,
    filename: str,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Render the net to ``filename``, whose extension selects the format."""
    drawing.write_graph(_build_dot(caffe_net, rankdir, phase), filename)
