"""Non-maximum suppression with results of a fixed size, and the table of detections built from it.

The work depends on the data, but the shapes do not. Every function takes JAX or NumPy arrays.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jcaffe.layers.forks.array_ops import find_top_scores, get_namespace, map_items, run_while
from jcaffe.layers.forks.boxes import compute_overlaps
from jcaffe.registry import Padding

BLOCK_SIZE = 128  # Candidates that are decided together.


class Suppression(NamedTuple):
    """A box is kept unless it overlaps a kept box of its class by more than ``threshold``.

    Attributes:
        eta: While a class's threshold is above 0.5, each kept box multiplies it by this factor.
        max_count: How many boxes an image keeps at most, or -1 for no limit.
    """

    threshold: float
    eta: float = 1.0
    max_count: int = -1

    def list_thresholds(self, capacity: int) -> list[float]:
        """The threshold after 0, 1, ... kept boxes. The last one holds from there on."""
        thresholds = [self.threshold]
        while self.eta < 1 and thresholds[-1] > 0.5 and len(thresholds) < capacity:
            thresholds.append(thresholds[-1] * self.eta)
        return thresholds


def take_rows(rows: Any, indices: Any) -> Any:
    """Of each image's (N, P, ...) rows, those at its (N, K) indices."""
    return rows[np.arange(len(rows))[:, None], indices]


def select_boxes(
    settings: Suppression, scores: Any, boxes: Any, rows: Any, top_k: int = -1
) -> tuple[Any, Any]:
    """Suppression within one class: the kept ``rows``, (N, capacity, W), and their (N,) counts.

    ``scores`` is (N, P), ``boxes`` (N, P, 4) and ``rows`` (N, P, W). The candidates are the
    ``top_k`` best boxes, or all for -1, without those that score minus infinity or NaN.
    """
    scores, order = find_top_scores(scores, top_k if top_k > 0 else scores.shape[1])
    kept, counts = suppress_boxes(settings, scores, take_rows(boxes, order), None)
    return take_rows(rows, take_rows(order, kept)), counts


def suppress_boxes(settings: Suppression, scores: Any, boxes: Any, classes: Any) -> tuple[Any, Any]:
    """The indices of each image's kept boxes, (N, capacity), and their (N,) counts.

    ``scores`` (N, M) descend, ``boxes`` is (N, M, 4) and ``classes`` (N, M), or None for one class.
    """
    size = scores.shape[1]
    capacity = size if settings.max_count < 0 else min(size, settings.max_count)
    candidate_counts = (scores > -np.inf).sum(axis=1, dtype=np.int32)
    suppress = functools.partial(_suppress_image, settings, capacity)
    arrays = (boxes, candidate_counts) if classes is None else (boxes, candidate_counts, classes)
    kept, counts = map_items(suppress, *arrays)
    return kept[:, : max(capacity, 1)], counts


def _suppress_image(
    settings: Suppression, capacity: int, boxes: Any, candidate_count: Any, classes: Any = None
) -> tuple[Any, Any]:
    xp, size = get_namespace(boxes, classes, candidate_count), len(boxes)
    block_size = min(BLOCK_SIZE, size)
    positions = np.arange(block_size, dtype=np.int32)
    slots = np.arange(-(-max(capacity, 1) // block_size) * block_size, dtype=np.int32)
    thresholds = xp.asarray(settings.list_thresholds(capacity), boxes.dtype)
    # Under `jax.shard_map`, a loop's initial state must vary across devices as its inputs do.
    zero = candidate_count * (boxes[0, 0] > np.inf) * 0

    def compute_class_overlaps(others: Any, block: Any, is_comparable: Any) -> tuple[Any, Any]:
        """Return the mask of same-class pairs within ``is_comparable``, and their overlaps."""
        if classes is not None:
            is_comparable = is_comparable & (classes[others, None] == classes[block])
        return is_comparable, xp.where(
            is_comparable, compute_overlaps(boxes[others], boxes[block]), 0
        )

    def compare_with_kept(kept: Any, kept_count: Any, block: Any) -> tuple[Any, Any]:
        """Each box's largest overlap with the kept boxes of its class, and their number."""

        def compare_block(state: Any) -> Any:
            start, max_overlap, class_counts = state
            is_kept = start + positions < kept_count
            is_comparable, overlaps = compute_class_overlaps(
                kept[start + positions], block, is_kept[:, None]
            )
            class_counts = class_counts + is_comparable.sum(axis=0, dtype=np.int32)
            return start + block_size, xp.maximum(max_overlap, overlaps.max(axis=0)), class_counts

        zeros = zero * positions
        initial = zero, zeros.astype(boxes.dtype), zeros
        return run_while(lambda state: state[0] < kept_count, compare_block, initial)[1:]

    def decide_block(state: Any) -> Any:
        start, kept, kept_count = state
        block = xp.minimum(start + positions, size - 1)
        is_candidate = start + positions < candidate_count
        precedes, overlaps = compute_class_overlaps(block, block, positions[:, None] < positions)
        max_kept_overlap, class_counts = compare_with_kept(kept, kept_count, block)

        # A box depends only on those before it, so the greedy result is the only fixed point.
        def update_mask(masks: Any) -> Any:
            keep, threshold = masks[0], thresholds[0]
            if len(thresholds) > 1:
                earlier = class_counts + (precedes & keep[:, None]).sum(axis=0)
                threshold = thresholds[xp.minimum(earlier, len(thresholds) - 1)]
            max_overlap = overlaps.max(axis=0, where=keep[:, None], initial=0)
            return is_candidate & (xp.maximum(max_kept_overlap, max_overlap) <= threshold), keep

        initial_mask = is_candidate & (max_kept_overlap <= thresholds[0])
        keep, _ = run_while(
            lambda masks: (masks[0] != masks[1]).any(), update_mask, (initial_mask, ~initial_mask)
        )
        ranks = xp.cumsum(keep, dtype=np.int32)
        added = start + (ranks <= positions[:, None]).sum(axis=1, dtype=np.int32)
        is_added = (slots >= kept_count) & (slots < kept_count + ranks[-1])
        kept = xp.where(is_added, added[(slots - kept_count) % block_size], kept)
        return start + block_size, kept, kept_count + ranks[-1]

    def has_candidates(state: Any) -> Any:
        return (state[0] < candidate_count) & (state[2] < capacity)

    _, kept, kept_count = run_while(has_candidates, decide_block, (zero, zero * slots, zero))
    return kept, xp.minimum(kept_count, capacity)


def join_images(rows: Any, counts: Any) -> Any:
    """The first ``counts`` of each image's (N, capacity, W) rows, as (N * capacity, 1 + W).

    Each row starts with its image's index. The padding comes last, and is -1.
    """
    xp, (image_count, capacity, _) = get_namespace(rows), rows.shape
    ends, positions = xp.cumsum(counts), xp.arange(image_count * capacity)
    images = xp.minimum((positions[:, None] >= ends).sum(axis=1), image_count - 1)
    ranks = xp.minimum(positions - (ends - counts)[images], capacity - 1)
    table = xp.concatenate([images[:, None].astype(rows.dtype), rows[images, ranks]], axis=1)
    return xp.where(positions[:, None] < counts.sum(), table, -1)


def tabulate_detections(rows: Any, counts: Any) -> Any:
    """`join_images` as a (1, 1, K, 1 + W) blob.

    Where no image has a detection, each gets one row of -1, as a blob cannot be empty in Caffe.
    """
    xp, is_empty = get_namespace(rows), ~counts.any()
    return join_images(xp.where(is_empty, -1, rows), xp.where(is_empty, 1, counts))[None, None]


def find_detection_padding(cfg: Any, x: Any, y: Any) -> Padding:
    """The padding of a top from `tabulate_detections`."""
    return Padding((y[0, 0, :, 0] >= 0).sum(), axis=2, value=-1)


def find_region_padding(cfg: Any, x: Any, y: Any) -> Padding:
    """The padding of tops of which the first has rows from `join_images`."""
    return Padding((y[0][:, 0] >= 0).sum(), value=-1)
