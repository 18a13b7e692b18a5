"""Verifies the declarations of which inputs each output of a layer depends on.

The runtime pads, splits and tiles the bottoms according to these declarations.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jcaffe.graph import Node
from jcaffe.kernels.window import Sizes, Window
from jcaffe.layers.windows import compute_window_areas
from jcaffe.registry import WindowRule
from jcaffe.testing.compiled import Outputs
from jcaffe.testing.declarations import describe_mismatch
from jcaffe.testing.gradients import Evaluation


class DependencyCheck:
    """Runs a layer on variants of one sample. A false declaration raises `ValueError`."""

    def __init__(
        self, node: Node, evaluation: Evaluation, outputs: Outputs, rng: np.random.Generator
    ) -> None:
        self.call, self.evaluation, self.outputs, self.rng = node.call, evaluation, outputs, rng
        self.xs, self.ys = evaluation.sample.xs, outputs.ys
        self.mixed_axes = node.call.find_mixed_axes(self.xs)

    def run(self) -> None:
        """Verify each declaration that the layer has."""
        layer = self.call.layer
        if layer.host or not self.xs or not all(x.size for x in self.xs):
            return
        if self.mixed_axes is not None:
            self._verify_purity()
            self._verify_mixed_axes(self.mixed_axes)
        if rule := self.call.find_window(self.xs[0].shape[2:]):
            self._verify_window(rule)
        if layer.pools_regions:
            self._verify_regions()
        if layer.preserves_positions and self.xs[0].ndim == 4:
            self._verify_positions()
        if layer.reshapes:
            claim = "reshapes=True is declared, but in row-major order top 0"
            self._compare(self.ys[0].ravel(), self.xs[0].ravel(), claim)

    def _run_forward(self, xs: Sequence[Any], claim: str) -> tuple[np.ndarray, ...]:
        sample = self.evaluation.sample._replace(xs=tuple(xs))
        try:
            return self.evaluation.compiled.run_forward(sample).ys
        except (ValueError, TypeError) as error:
            raise ValueError(f"{claim} the forward fails: {error}") from error

    def _compare(self, actual: Any, expected: Any, claim: str) -> None:
        if mismatch := describe_mismatch(actual, expected, self.evaluation.value_tolerance):
            raise ValueError(f"{claim} {mismatch}")

    def _draw_values(self, x: np.ndarray, shape: Sizes) -> np.ndarray:
        """Random elements of ``x``, which are valid wherever the layer restricts its inputs."""
        return self.rng.choice(x.ravel(), shape)

    def _verify_purity(self) -> None:
        sample, claim = self.evaluation.sample, "def_mixed_axes does not give None, but"
        for name, blob in self.outputs.state.items():
            if not np.array_equal(np.ravel(blob), np.ravel(sample.state[name])):
                raise ValueError(f'{claim} the forward changes the state "{name}"')
        if sample.key is not None:
            reseeded = sample._replace(key=jax.random.fold_in(sample.key, 1))
            for index, y in enumerate(self.evaluation.compiled.run_forward(reseeded).ys):
                self._compare(y, self.ys[index], f"{claim} with another key, top {index}")

    def _verify_mixed_axes(self, mixed: frozenset[int]) -> None:
        """Extend the other axes at both ends. The middle of each top must stay the same."""
        layer, shape = self.call.layer, self.xs[0].shape
        source = (
            f"def_mixed_axes returns {sorted(mixed)}" if layer.mixed_axes else "elementwise=True"
        )
        scaled = tuple(jax.ShapeDtypeStruct([7 * n for n in x.shape], "float32") for x in self.xs)
        if self.call.find_mixed_axes(scaled) != mixed:
            raise ValueError(f"{source} only for some sizes, but may depend only on ranks")
        # A reshape with an inferred size may accept only multiples of the sample's size.
        widths = {a: n if layer.reshapes else 1 for a, n in enumerate(shape) if a not in mixed}
        if not widths:
            return
        claim, xs = f"{source}, but when the axes {list(widths)} are extended,", []
        for x in self.xs:
            pads = [widths.get(a, 0) * ((n,) == shape[a : a + 1]) for a, n in enumerate(x.shape)]
            extended_shape = tuple(n + 2 * pad for n, pad in zip(x.shape, pads, strict=True))
            extended = np.array(self._draw_values(x, extended_shape))
            extended[_slice_box(pads, x.shape)] = x
            xs.append(extended)
        for index, (y, expected) in enumerate(
            zip(self._run_forward(xs, claim), self.ys, strict=True)
        ):
            starts = [(m - n) // 2 for m, n in zip(y.shape, expected.shape, strict=False)]
            if y.ndim != expected.ndim or {a for a, n in enumerate(starts) if n} != set(widths):
                raise ValueError(f"{claim} top {index} changes from {expected.shape} to {y.shape}")
            self._compare(y[_slice_box(starts, expected.shape)], expected, f"{claim} top {index}")

    def _verify_window(self, rule: WindowRule) -> None:
        claim = f"def_window returns {rule}, but"
        size, top_size = self.xs[0].shape[2:], self.ys[0].shape[2:]
        if rule.kind != "crop":
            expected = rule.compute_top_size(size)
        else:
            pairs = enumerate(zip(size, self.xs[-1].shape[2:], strict=False), 2)
            expected = tuple(b if a in (self.mixed_axes or (a,)) else n for a, (n, b) in pairs)
        if top_size != expected:
            raise ValueError(f"{claim} top 0 has the size {top_size}, not {expected}")
        if rule.kind != "global":
            self._verify_size_independence(rule, claim)
            # Further bottoms may displace the window of a layer that is never padded.
            if len(self.xs) == 1 or self.mixed_axes is not None:
                self._verify_locality(rule, claim)
        has_one_input = len(self.xs) == 1 or self.call.layer.pairwise
        if self.mixed_axes is not None and rule.kind != "crop" and has_one_input:
            self._verify_fill(rule, claim)

    def _verify_size_independence(self, rule: WindowRule, claim: str) -> None:
        def remove_high_padding(rule: WindowRule | None) -> Any:
            if rule is None:
                return None
            pad = tuple((low, 0) for low, _ in rule.window.pad)
            return rule._replace(window=rule.window._replace(pad=pad))

        for increment in range(1, max(rule.window.stride, default=0) + 1):
            size = tuple(n + increment for n in self.xs[0].shape[2:])
            try:
                other = self.call.find_window(size)
            except ValueError:  # The layer rejects this size.
                continue
            if remove_high_padding(other) != remove_high_padding(rule):
                raise ValueError(f"{claim} {other} for {size}; only the high padding may vary")

    def _verify_locality(self, rule: WindowRule, claim: str) -> None:
        """Change the input pixels outside a window, or one input pixel of a transposed window."""
        x, y, is_transposed = self.xs[0], self.ys[0], rule.kind == "transposed"
        strided, dense = (x, y) if is_transposed else (y, x)
        for fraction in (0, 0.5, 1):
            index = tuple(int(fraction * (n - 1)) for n in strided.shape[2:])
            pixel = np.zeros(strided.shape[2:], bool)
            pixel[index] = True
            outside = ~_create_window_mask(rule.window, index, dense.shape[2:])
            changed, kept = (pixel, outside) if is_transposed else (outside, pixel)
            xs = [np.where(changed, self._draw_values(x, x.shape), x), *self.xs[1:]]
            actual = np.where(kept, self._run_forward(xs, claim)[0], y)
            self._compare(actual, y, f"{claim} when pixels outside its window change, top 0")

    def _verify_fill(self, rule: WindowRule, claim: str) -> None:
        """Surround the input with ``fill``. The top must only shift."""
        stride, ones = rule.window.stride, (1,) * len(rule.window.stride)
        widths, starts = (ones, stride) if rule.kind == "transposed" else (stride, ones)
        pads = [(0, 0), (0, 0), *((width, width) for width in widths)]
        xs = [np.pad(x, pads, constant_values=rule.fill) for x in self.xs]
        claim = f"{claim} when the input is padded with {rule.fill},"
        actual, expected = self._run_forward(xs, claim)[0], self.ys[0]
        size, padded_size = self.xs[0].shape[2:], xs[0].shape[2:]
        if rule.is_average and (padded_rule := self.call.find_window(padded_size)):
            actual = actual * compute_window_areas(padded_rule.window, padded_size)
            expected = expected * compute_window_areas(rule.window, size)
        if rule.kind != "global":
            actual = actual[_slice_box((0, 0, *starts), expected.shape)]
        self._compare(actual, expected, f"{claim} top 0")

    def _verify_regions(self) -> None:
        claim = "pools_regions=True is declared, but when regions are reordered and repeated,"
        features, regions = self.xs
        if any(y.shape[:1] != regions.shape[:1] for y in self.ys):
            raise ValueError(f"pools_regions=True needs tops of {len(regions)} rows, as bottom 1")
        order = np.append(np.arange(len(regions))[::-1], 0)
        for index, y in enumerate(self._run_forward([features, regions[order]], claim)):
            self._compare(y, self.ys[index][order], f"{claim} top {index}")

    def _verify_positions(self) -> None:
        """A small change of one input pixel must show at the same pixel of the top."""
        claim, x, y = "preserves_positions=True is declared, but", self.xs[0], self.ys[0]
        if y.shape[2:] != x.shape[2:]:
            raise ValueError(f"{claim} a bottom of {x.shape} produces a top of {y.shape}")
        height, width = x.shape[2:]
        for row, column in ((0, width - 1), (height - 1, 0), (height // 2, width // 2)):
            changed = np.array(x)
            changed[:, :, row, column] += 0.01 * self._draw_values(x, x.shape[:2])
            change = np.abs(self._run_forward([changed, *self.xs[1:]], claim)[0] - y).sum((0, 1))
            if change[row, column] < 0.1 * change.max():
                raise ValueError(f"{claim} the input pixel {(row, column)} moves in top 0")


def _slice_box(starts: Sequence[int], shape: Sizes) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def _create_window_mask(window: Window, index: Sizes, size: Sizes) -> np.ndarray:
    """True for the pixels of an image of ``size`` that window number ``index`` spans."""
    axes = zip(index, window.stride, window.pad, window.extent, strict=True)
    spans = ((i * stride - low, extent) for i, stride, (low, _), extent in axes)
    mask = np.zeros(size, bool)
    mask[tuple(slice(max(start, 0), max(start + extent, 0)) for start, extent in spans)] = True
    return mask
