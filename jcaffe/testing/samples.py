"""The arguments at which a layer is checked: several scales, zeros and ties."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jcaffe.graph import Node
from jcaffe.registry import invoke_hook
from jcaffe.testing import points

Leaf = tuple[int, str | int]  # A path in ``(params, xs)``: (0, blob name) or (1, bottom index).

# exp(1000) overflows float64, as exp(100) does float32.
SCALES = (1e-3, 10.0, 1000.0)
# Sums of these magnitudes are exact in any order, and none is a likely threshold of a layer.
TIE_LEVELS = np.array([0, 45 / 64, 107 / 64])


class Sample(NamedTuple):
    """The arguments of one call of a layer.

    ``description`` names them in an error message. ``has_ties`` is false if they are random values,
    which do not lie on a kink.
    """

    params: dict[str, Any]
    xs: tuple[Any, ...]
    state: dict[str, Any]
    key: jax.Array | None
    description: str = ""
    has_ties: bool = False

    def get_leaf(self, leaf: Leaf) -> Any:
        """Return the parameter or bottom at ``leaf``."""
        return self[leaf[0]][leaf[1]]  # type: ignore[index]

    def replace_leaves(self, values: Mapping[Leaf, Any]) -> "Sample":
        """Return this sample with new values for some parameters and bottoms."""
        return self._replace(
            params={name: values.get((0, name), value) for name, value in self.params.items()},
            xs=tuple(values.get((1, i), x) for i, x in enumerate(self.xs)),
        )

    def shift_leaves(self, offsets: Mapping[Leaf, np.ndarray], factor: float) -> "Sample":
        """Return this sample with ``factor * offsets`` added, in each array's own dtype."""
        arrays = {leaf: self.get_leaf(leaf) for leaf in offsets}
        return self.replace_leaves(
            {leaf: np.asarray(x + factor * offsets[leaf], x.dtype) for leaf, x in arrays.items()}
        )


def generate_edge_samples(
    node: Node,
    base: Sample,
    raw_bottoms: Sequence[np.ndarray],
    free_indices: Collection[int],
    rng: np.random.Generator,
) -> Iterator[Sample]:
    """Yield variants of ``base``, which may lie on a kink or outside the domain of the layer.

    The bottoms in ``free_indices`` are transforms of ``raw_bottoms``, made valid by the layer's
    ``example``. The other bottoms keep their values.
    """
    transforms: dict[str, Callable[[Any], Any]] = {
        f"bottoms of scale {scale:g}": functools.partial(np.multiply, scale) for scale in SCALES
    }
    scaled = set(transforms)
    transforms["bottoms with zeros and ties"] = _quantize_to_tie_levels
    transforms["constant bottoms"] = lambda x: np.full_like(x, TIE_LEVELS[1])
    transforms["bottoms of zeros"] = np.zeros_like
    for description, transform in transforms.items() if free_indices else ():
        xs = [
            np.asarray(transform(x / points.get_magnitude(x)), x.dtype) if i in free_indices else x
            for i, x in enumerate(raw_bottoms)
        ]
        valid = points.make_valid_bottoms(node, xs, rng)
        sample = base.replace_leaves({(1, i): valid[i] for i in free_indices})
        yield sample._replace(description=description, has_ties=description not in scaled)

    signed: dict[Leaf, Any] = {
        (0, name): np.asarray(value * _draw_signs(value.shape, rng), value.dtype)
        for name, value in base.params.items()
    }
    if signed:
        sample = base.replace_leaves(signed)
        yield sample._replace(description="zero and negated parameters", has_ties=True)

    if layer_indices := node.layer.indices:
        rule = invoke_hook(
            layer_indices, node.cfg, node.layer.pack_bottoms(base.xs), **node.call.keywords
        )
        if rule.ignore is not None:
            labels = base.xs[rule.bottom].copy()
            labels.flat[::2] = rule.ignore
            sample = base.replace_leaves({(1, rule.bottom): labels})
            yield sample._replace(description=f"the ignored label {rule.ignore}")


def _quantize_to_tie_levels(x: np.ndarray) -> np.ndarray:
    return np.sign(x) * TIE_LEVELS[np.digitize(np.abs(x), (0.4, 1.2))] + 0.0  # No negative zero.


def _draw_signs(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return equal numbers of -1, 0 and 1, in random order."""
    return (rng.permutation(int(np.prod(shape))) % 3 - 1).reshape(shape)
