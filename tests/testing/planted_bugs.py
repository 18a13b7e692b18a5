"""Layers with deliberate bugs, which measure the checker's detection rate.

``register_*(bug)`` registers the layer "Planted" and returns its bottom shapes. With ``bug=None``
the layer is correct. ``python -m tests.testing.planted_bugs`` prints the result for each bug.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jcaffe
from jcaffe.registry import Indices
from jcaffe.testing import check_layer

IMAGES, ROWS = (2, 4, 3, 5), (6, 8)
BUGS = {}


def declare_bugs(*bugs):
    def add_family(register):
        BUGS[register] = bugs
        return register

    return add_family


def register_unary(forward, compute_dx, **declarations):
    layer = jcaffe.layer("Planted", **declarations)(lambda cfg, params, x: forward(x))
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, compute_dx(x, y, dy)))
    return layer


@declare_bugs("no upper mask", "no lower mask", "upper bound of 5", "mask from dy", "inclusive y")
def register_relu6(bug):
    def compute_dx(x, y, dy):
        masks = {
            "no upper mask": x > 0,
            "no lower mask": x < 6,
            "upper bound of 5": (x > 0) & (x < 5),
            "mask from dy": (dy > 0) & (x < 6),
            "inclusive y": (y > 0) & (y <= 6),
        }
        return dy * masks.get(bug, (x >= 0) & (x <= 6))

    register_unary(lambda x: jnp.clip(x, 0, 6), compute_dx, elementwise=True)
    return [ROWS]


@declare_bugs("overflow", "clamped input", "1% too large", "sigmoid of y")
def register_softplus(bug):
    def compute_dx(x, y, dy):
        slopes = {
            "overflow": jnp.exp(x) / (1 + jnp.exp(x)),
            "clamped input": jax.nn.sigmoid(x.clip(-5, 5)),
            "1% too large": 1.01 * jax.nn.sigmoid(x),
            "sigmoid of y": jax.nn.sigmoid(y),
        }
        return dy * slopes.get(bug, jax.nn.sigmoid(x))

    register_unary(lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x))), compute_dx)
    return [ROWS]


@declare_bugs("no linear region", "no sign")
def register_huber(bug):
    def compute_dx(x, y, dy):
        slopes = {"no linear region": x, "no sign": jnp.where(abs(x) < 20, x, 20)}
        return dy * slopes.get(bug, x.clip(-20, 20))

    register_unary(lambda x: jnp.where(abs(x) < 20, x * x / 2, 20 * abs(x) - 200), compute_dx)
    return [ROWS]


@declare_bugs("no epsilon", "no projection")
def register_normalization(bug):
    def compute_norm(x, epsilon=1e-10):
        return jnp.sqrt((x * x).sum(1, keepdims=True) + epsilon)

    def compute_dx(x, y, dy):
        projection = 0 if bug == "no projection" else y * (dy * y).sum(1, keepdims=True)
        return (dy - projection) / (compute_norm(x, 0) if bug == "no epsilon" else compute_norm(x))

    register_unary(lambda x: x / compute_norm(x), compute_dx)
    return [ROWS]


@declare_bugs("NaN at zero")
def register_norm(bug):
    register_unary(
        lambda x: jnp.sqrt((x * x).sum(1, keepdims=True)),
        lambda x, y, dy: dy * x / (y if bug else jnp.where(y == 0, 1, y)),
    )
    return [ROWS]


@declare_bugs("every tie gets dy", "no tie gets dy", "argmin", "argmax of abs")
def register_row_maximum(bug):
    def compute_dx(x, y, dy):
        is_maximum = x == y
        masks = {
            "every tie gets dy": is_maximum,
            "no tie gets dy": is_maximum & (is_maximum.sum(1, keepdims=True) == 1),
        }
        scores = {"argmin": -x, "argmax of abs": abs(x)}.get(bug, x)
        return dy * masks.get(bug, jax.nn.one_hot(scores.argmax(1), x.shape[1], dtype=bool))

    register_unary(lambda x: x.max(1, keepdims=True), compute_dx)
    return [ROWS]


@declare_bugs("both get a tie", "neither gets a tie")
def register_binary_maximum(bug):
    layer = jcaffe.layer("Planted", bottoms=2)(lambda cfg, params, x: jnp.maximum(*x))

    @layer.def_backward
    def compute_gradients(cfg, params, x, y, dy):
        first = x[0] > x[1] if bug == "neither gets a tie" else x[0] >= x[1]
        second = x[1] >= x[0] if bug == "both get a tie" else x[1] > x[0]
        return {}, (dy * first, dy * second)

    return [ROWS, ROWS]


@declare_bugs("division", "guarded division", "swapped", "false label", "not differentiable")
def register_product(bug):
    declarations = {
        "false label": {"labels": (1,)},
        "not differentiable": {"differentiable": False},
    }.get(bug, {})
    layer = jcaffe.layer("Planted", bottoms=2, **declarations)(lambda cfg, params, x: x[0] * x[1])

    @layer.def_backward
    def compute_gradients(cfg, params, x, y, dy):
        factors = {
            "division": [y / factor for factor in x],
            "guarded division": [jnp.where(factor == 0, 0, y / factor) for factor in x],
            "swapped": x,
        }
        return {}, tuple(dy * factor for factor in factors.get(bug, x[::-1]))

    return [ROWS, ROWS]


@declare_bugs("mask from y", "x from y", "mean for sum", "slope on the wrong axis")
def register_prelu(bug):
    def broadcast_slope(params, channel_axis):
        return params["slope"][:, None, None] if channel_axis == 1 else params["slope"]

    @jcaffe.layer("Planted", params=("slope",))
    def apply_prelu(cfg, params, x, *, channel_axis):
        return jnp.where(x > 0, x, x * broadcast_slope(params, channel_axis))

    apply_prelu.def_init(lambda cfg, key, x: {"slope": np.full(x.shape[1], 0.25)})

    @apply_prelu.def_backward
    def compute_gradients(cfg, params, x, y, dy, *, channel_axis):
        slope = broadcast_slope(params, 1 if bug == "slope on the wrong axis" else channel_axis)
        is_positive = (y if bug == "mask from y" else x) > 0
        terms = jnp.where(is_positive, 0, dy * (y / slope if bug == "x from y" else x))
        reduce = jnp.mean if bug == "mean for sum" else jnp.sum
        dslope = reduce(jnp.moveaxis(terms, channel_axis, 0), (1, 2, 3))
        return {"slope": dslope}, jnp.where(is_positive, dy, dy * slope)

    return [(2, 3, 3, 3)]


@declare_bugs("backward uses axis 1", "both use axis 1", "allows a fixed axis", "allows by size")
def register_channel_softmax(bug):
    def get_axis(x, channel_axis):
        is_fixed = bug in ("both use axis 1", "allows a fixed axis")
        return 1 if is_fixed or (bug == "allows by size" and len(x) > 2) else channel_axis

    @jcaffe.layer("Planted", channels_last=bug == "both use axis 1")
    def apply_softmax(cfg, params, x, *, channel_axis):
        return jax.nn.softmax(x, get_axis(x, channel_axis))

    @apply_softmax.def_backward
    def compute_gradients(cfg, params, x, y, dy, *, channel_axis):
        axis = 1 if bug == "backward uses axis 1" else get_axis(x, channel_axis)
        return {}, y * (dy - (dy * y).sum(axis, keepdims=True))

    apply_softmax.def_allows_channels_last(lambda cfg, x: bug != "allows by size" or len(x) <= 2)
    return [IMAGES]


@declare_bugs("state uses axis 1", "misspelled state", "mean is constant", "test uses the batch")
def register_centering(bug):
    def compute_mean(x, channel_axis):
        return jnp.moveaxis(x, channel_axis, -1).mean((0, 1, 2))

    def subtract_mean(x, mean, channel_axis):
        return x - (mean[:, None, None] if channel_axis == 1 else mean)

    @jcaffe.layer("Planted", state=("mean",))
    def apply_centering(cfg, params, x, *, state, train, channel_axis):
        if not train:
            return subtract_mean(x, state["mean"], channel_axis), state
        mean = compute_mean(x, 1 if bug == "state uses axis 1" else channel_axis)
        update = {"maen" if bug == "misspelled state" else "mean": (state["mean"] + mean) / 2}
        return subtract_mean(x, compute_mean(x, channel_axis), channel_axis), state | update

    apply_centering.def_init(lambda cfg, key, x: {"mean": np.zeros(x.shape[1])})

    @apply_centering.def_backward
    def compute_gradients(cfg, params, x, y, dy, *, train, channel_axis):
        if (train and bug != "mean is constant") or bug == "test uses the batch":
            return {}, subtract_mean(dy, compute_mean(dy, channel_axis), channel_axis)
        return {}, dy

    return [(2, 3, 3, 3)]


@declare_bugs("new key", "no rescaling", "mask depends on layout", "inverted residual")
def register_dropout(bug):
    def draw_mask(key, x, channel_axis):
        if bug == "mask depends on layout":
            return jax.random.bernoulli(key, 0.5, x.shape)
        mask = jax.random.bernoulli(key, 0.5, jnp.moveaxis(x, channel_axis, 1).shape)
        return jnp.moveaxis(mask, 1, channel_axis)

    @jcaffe.layer("Planted", residuals=True, elementwise=True)
    def apply_dropout(cfg, params, x, *, key, channel_axis):
        mask = draw_mask(key, x, channel_axis)
        return 2 * x * mask, ~mask if bug == "inverted residual" else mask

    @apply_dropout.def_backward
    def compute_gradients(cfg, params, x, y, dy, *, key, residuals, channel_axis):
        if bug == "new key":
            residuals = draw_mask(jax.random.fold_in(key, 1), x, channel_axis)
        return {}, dy * residuals * (1 if bug == "no rescaling" else 2)

    return [IMAGES]


@declare_bugs("softmax", "cumulative sum", "position dependent", "global maximum", "reduction")
def register_elementwise(bug):
    functions = {
        "softmax": lambda x: jax.nn.softmax(x, 1),
        "cumulative sum": lambda x: x.cumsum(0),
        "position dependent": lambda x: x * jnp.arange(x.shape[-1]),
        "global maximum": lambda x: x / abs(x).max(),
        "reduction": lambda x: x.sum(1),
    }
    jcaffe.layer("Planted", elementwise=True)(lambda cfg, params, x: functions.get(bug, abs)(x))
    return [IMAGES if bug == "softmax" else ROWS]


@declare_bugs("argmax uses axis 1")
def register_argmax(bug):
    @jcaffe.layer("Planted", differentiable=False)
    def apply_argmax(cfg, params, x, *, channel_axis):
        return x.argmax(1 if bug else channel_axis, keepdims=True)

    return [IMAGES]


@declare_bugs("ignore is not masked", "size too large", "no label", "label out of range", "no dy")
def register_label_loss(bug):
    labels = {"no label": (), "label out of range": (1, 2)}.get(bug, (1,))

    @jcaffe.layer("Planted", bottoms=2, labels=labels, loss=True)
    def apply_loss(cfg, params, x):
        scores = x[0][jnp.arange(len(x[1])), x[1].astype(int)]
        return jnp.where(x[1] == -1, 0, scores**2).sum()

    @apply_loss.def_backward
    def compute_gradients(cfg, params, x, y, dy):
        indices = x[1].astype(int).clip(max=x[0].shape[1] - 1)
        indices = indices % x[0].shape[1] if bug == "ignore is not masked" else indices
        dx = 2 * x[0] * jax.nn.one_hot(indices, x[0].shape[1], dtype=x[0].dtype)
        return {}, (dx if bug == "no dy" else dx * dy, None)

    apply_loss.def_indices(lambda cfg, x: Indices(1, x[0].shape[1] + (bug == "size too large"), -1))
    return [ROWS, ROWS[:1]]


@declare_bugs("wrong size", "wrong rank", "no saturation", "every tie gets dy")
def register_host_maximum(bug):
    def compute_dx(x, y, dy):
        is_maximum = x == x.max(1, keepdims=True)
        share = is_maximum / (1 if bug == "every tie gets dy" else is_maximum.sum(1, keepdims=True))
        return share * (dy * ((y < 8) | (bug == "no saturation")))[:, None]

    layer = register_unary(lambda x: np.minimum(x.max(1), 8), compute_dx, host=True)
    shapes = {"wrong size": ROWS[1:], "wrong rank": (ROWS[0], 1)}
    layer.def_shapes(lambda cfg, x: [shapes.get(bug, x.shape[:1])])
    return [ROWS]


@declare_bugs("pairwise")
def register_sum(bug):
    jcaffe.layer("Planted", bottoms=(1, None), pairwise=bool(bug))(lambda cfg, params, x: sum(x))
    return [ROWS, ROWS]


def check_planted_layer(register, bug, **options):
    """Return the checker's error message, or "" if the layer passes."""
    shapes = register(bug)
    try:
        check_layer('type: "Planted"', *shapes, **options)
    except (AssertionError, jcaffe.Error) as error:  # Building the net detects some bugs.
        return str(error)
    return ""


if __name__ == "__main__":
    detections = []
    for register, bugs in BUGS.items():
        for bug in (None, *bugs):
            message = check_planted_layer(register, bug)
            print(f"{register.__name__}, {bug or 'correct'}: {message or 'passes'}")
            detections += [bool(message)] if bug else []
    print(f"Detected {sum(detections)} of {len(detections)} bugs.")
