"""Writes layers.md from the registry: ``python -m docs.generate_layers``."""

import dataclasses
import inspect
import re
from pathlib import Path

from jcaffe import registry
from jcaffe.registry import Layer
from jcaffe.schema import BlobShape, FillerParameter, get_block_name
from jcaffe.schema.declare import Field, get_fields

PAGE = Path(__file__).with_name("layers.md")
GROUP_TITLES = (
    "Caffe's layers",
    "Transformer layers",
    "Losses",
    "Data layers",
    "Layers from forks",
)
TRANSFORMER_MODULES = ("attention", "gelu", "group_norm", "layer_norm", "matmul")

INTRODUCTION = """\
# Layer reference

Every built-in layer type, with its bottoms, tops, blobs and fields. The command
`python -m docs.generate_layers` writes this page from the registry, so edit the layers' docstrings
rather than the page.

- Shapes are Caffe's: (N, C, H, W) for images. A negative `axis` counts from the end.
- Labels and indices are floats, truncated toward zero. One that is out of range raises an error
  that names the layer and the value. Inside your own `jax.jit` the layer outputs NaN.
- Blobs are listed in the order of a weights file, under their keys in `params[layer]` or
  `state[layer]`. Settings such as `bias_term: false` omit some.
- `engine` is parsed and ignored.

A layer is also a function that you can call:

```python
import numpy as np
from jcaffe import registry

relu = registry.get("ReLU")
y = relu(relu.config(negative_slope=0.5), {}, np.float32([-2, 3]))
assert y.tolist() == [-1, 3]
```"""


def get_defining_module(layer: Layer) -> str:
    """A fork's layer may reuse a stock forward and define only its own setup."""
    function = layer.setup or layer.forward
    return getattr(function, "func", function).__module__  # It may be a `functools.partial`.


def get_group_title(layer: Layer) -> str:
    module = get_defining_module(layer)
    if ".forks." in module or module.endswith(".maxout"):
        return "Layers from forks"
    if module.rpartition(".")[2] in TRANSFORMER_MODULES:
        return "Transformer layers"
    if ".data." in module or layer.type == "Input":
        return "Data layers"
    return "Losses" if layer.loss else "Caffe's layers"


def format_docstring(documented: object) -> str:
    """Return the docstring of ``documented`` as Markdown."""
    return (inspect.getdoc(documented) or "").replace("``", "`")


def format_description(layer: Layer) -> str:
    """Return the forward's docstring, preceded by the setup's if it is from another module."""
    reuses_forward = get_defining_module(layer) != layer.forward.__module__
    setup_text = format_docstring(layer.setup) if reuses_forward else ""
    return f"{setup_text}\n\n{format_docstring(layer.forward)}".strip()


def format_names(identifiers: tuple[str, ...] | list[str]) -> str:
    return ", ".join(f"`{identifier}`" for identifier in identifiers)


def format_count(count: int | tuple[int, int | None]) -> str:
    low, high = (count, count) if isinstance(count, int) else count
    return f"{low}" if low == high else f"{low} or more" if high is None else f"{low} to {high}"


def format_link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def format_condition(layer: Layer) -> str:
    """Return the condition that selects ``layer`` among the variants of its type."""
    if layer.engine:
        return f'**With `engines={{"{layer.type}": "{layer.engine}"}}`:** '
    return f"**If it {layer.when.__name__.replace('_', ' ')}:** " if layer.when else ""


def list_properties(layer: Layer) -> list[str]:
    """Return the bullet list under a layer's heading."""
    lines = [f"Bottoms: {format_count(layer.bottoms)}. Tops: {format_count(layer.tops)}."]
    if layer.pairwise:
        lines = ["Bottoms: 1 or more, of one shape. Tops: one for each bottom."]
    if blobs := layer.order or (*layer.params, *layer.state):
        lines.append(f"Blobs: {format_names(blobs)}.")
    if layer.state:
        lines.append(f"In `state`, and not trained: {format_names(layer.state)}.")
    if layer.carry:
        lines.append(f"In `state`, and not saved with the weights: {format_names(layer.carry)}.")
    if not (layer.differentiable or layer.data):
        lines.append("It is not differentiable.")
    elif layer.labels:
        label_bottoms = ("the last bottom" if i == -1 else f"bottom {i}" for i in layer.labels)
        lines.append(f"No gradient is propagated to {' or '.join(label_bottoms)}.")
    if layer.host:
        lines.append("It runs on the host, as a callback under `jax.jit`.")
    if layer.padding:
        lines.append("Under `jax.jit`, its tops have [padded rows](api.md#inside-a-trace).")
    return [f"- {line}" for line in lines]


def format_field_type(field: Field) -> str:
    if field.kind == "enum":
        return format_names(field.values)
    if isinstance(field.kind, str):
        return field.kind
    return (
        format_link(field.kind.__name__) if field.kind in SHARED_MESSAGES else field.kind.__name__
    )


def format_default(field: Field) -> str:
    if field.default is dataclasses.MISSING:
        return "required"
    if field.default in (None, ()) or dataclasses.is_dataclass(field.default):
        return "" if field.proto_default is None else f"`{field.proto_default}`"
    if isinstance(field.default, bool):
        return f"`{str(field.default).lower()}`"
    if field.kind == "string":
        return f'`"{field.default}"`'
    return f"`{field.default:g}`" if isinstance(field.default, float) else f"`{field.default}`"


def format_field_rows(cls: type, prefix: str = "") -> list[str]:
    rows = []
    for name, field in get_fields(cls).items():
        type_text = f"{'repeated ' * field.repeated}{format_field_type(field)}"
        rows.append(f"| `{prefix}{name}` | {type_text} | {format_default(field)} |")
        if dataclasses.is_dataclass(field.kind) and field.kind not in SHARED_MESSAGES:
            rows += format_field_rows(field.kind, f"{prefix}{name}.")
    return rows


def format_field_table(cls: type, title: str) -> str:
    return "\n".join([f"| {title} | Type | Default |", "|---|---|---|", *format_field_rows(cls)])


SHARED_MESSAGES = (BlobShape, FillerParameter)


def render_page() -> str:
    """Return the complete reference as Markdown."""
    groups: dict[str, dict[str, list[Layer]]] = {title: {} for title in GROUP_TITLES}
    aliases: dict[str, set[str]] = {}
    for name in sorted(registry.list_types(), key=str.lower):
        builtin_variants = [
            variant
            for variant in registry.list_variants(name)
            if variant.forward.__module__.startswith("jcaffe.")
        ]
        if builtin_variants and builtin_variants[0].type == name:
            groups[get_group_title(builtin_variants[0])][name] = builtin_variants
        elif builtin_variants:
            aliases.setdefault(builtin_variants[0].type, set()).add(name)

    parts = [INTRODUCTION]
    index = (
        f"| {title} | {', '.join(map(format_link, types))} |" for title, types in groups.items()
    )
    parts.append("\n".join(["| Group | Types |", "|---|---|", *index]))
    documenting_type: dict[type, str] = {}
    for title, types in groups.items():
        parts.append(f"## {title}")
        for name, variants in types.items():
            parts.append(f"### {name}")
            if name in aliases:
                parts.append(f"Aliases: {format_names(sorted(aliases[name]))}.")
            blocks: list[type] = []
            for layer in sorted(variants, key=lambda v: (not v.engine, not v.when))[::-1]:
                parts += [
                    format_condition(layer) + format_description(layer),
                    "\n".join(list_properties(layer)),
                ]
                blocks += layer.config if isinstance(layer.config, tuple) else [layer.config]
            for cls in filter(None, dict.fromkeys(blocks)):
                if documenting_type.setdefault(cls, name) == name:
                    parts.append(format_field_table(cls, f"`{get_block_name(cls)}`"))
                else:
                    link = format_link(documenting_type[cls])
                    parts.append(f"`{get_block_name(cls)}` is listed under {link}.")
    parts.append("## Shared message types")
    for cls in SHARED_MESSAGES:
        parts += [f"### {cls.__name__}", format_field_table(cls, "Field")]
    return re.sub(r"\|  \|", "| |", "\n\n".join(parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
