"""The checker rejects a false declaration of each kind, and accepts the true one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.registry import Window, WindowRule
from jcaffe.testing import check_layer

IMAGES = (2, 3, 5, 6)


def check_declarations(forward, *shapes, **declared):
    jcaffe.layer("Planted", **{"differentiable": False} | declared)(forward)
    return check_layer('type: "Planted"', *(shapes or [IMAGES]))


def wrap_unary(function):
    return lambda cfg, params, x: function(x)


def declare_axes(*axes):
    return {"mixed_axes": lambda cfg, x: axes}


def declare_window(pad=(1, 1), fill=-np.inf):
    rule = WindowRule(Window((3, 3), (1, 1), (pad,) * 2, (1, 1)), fill=fill)
    return {"window": lambda cfg, size: rule} | declare_axes(2, 3)


def dilate(cfg, params, x):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1,) * 4, "SAME")


def add_noise(cfg, params, x, *, key):
    return x + jax.random.normal(key, (), x.dtype)


def declare_numpy_forward(function):
    return {"numpy_forward": wrap_unary(function)}


# The forward, a true declaration, a false one, and the expected message.
PLANTED = {
    "channel sum": (wrap_unary(lambda x: x.cumsum(1)), declare_axes(1), declare_axes(2), "axes"),
    "batch size": (wrap_unary(lambda x: x / len(x)), declare_axes(0), declare_axes(), "axes"),
    "random": (add_noise, {"mixed_axes": lambda cfg, x: None}, declare_axes(), "another key"),
    "fill": (dilate, declare_window(), declare_window(fill=9.0), "padded with 9"),
    "offset": (dilate, declare_window(), declare_window(pad=(0, 2)), "outside its window"),
    "size": (dilate, declare_window(), declare_window(pad=(0, 0)), "has the size"),
    "numpy": (
        wrap_unary(jnp.sin),
        declare_numpy_forward(np.sin),
        declare_numpy_forward(np.cos),
        "def_numpy_forward",
    ),
    "order": (wrap_unary(lambda x: x.T.ravel()), {}, {"reshapes": True}, "row-major"),
    "shift": (wrap_unary(lambda x: jnp.roll(x, 1, 3)), {}, {"preserves_positions": True}, "moves"),
    "ties": (
        wrap_unary(jnp.sin),
        {"ignores_ties": True},
        {"ignores_ties": True, "differentiable": True},
        "ignores_ties",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_false_declaration_is_rejected(name):
    forward, correct, incorrect, message = PLANTED[name]
    assert check_declarations(forward, **correct).ok
    with pytest.raises(AssertionError, match=message):
        check_declarations(forward, **incorrect)


def test_an_axis_of_size_one_is_verified():
    with pytest.raises(AssertionError, match="def_mixed_axes"):
        check_declarations(wrap_unary(lambda x: x.cumsum(0)), (1, 4), **declare_axes(1))


def test_mixed_axes_are_rejected_for_a_layer_that_changes_its_state():
    def count_calls(cfg, params, x, *, state):
        return x, {"calls": state["calls"] + 1}

    declared = {"state": "calls", "init": lambda cfg, key, x: {"calls": jnp.zeros(1, x.dtype)}}
    with pytest.raises(AssertionError, match='changes the state "calls"'):
        check_declarations(count_calls, **declared, **declare_axes())


def test_regions_that_depend_on_each_other_are_rejected():
    shapes, declared = (IMAGES, (4, 5)), {"bottoms": 2, "pools_regions": True}
    assert check_declarations(lambda cfg, p, xs: xs[0].sum() * xs[1], *shapes, **declared).ok
    with pytest.raises(AssertionError, match="pools_regions"):
        check_declarations(lambda cfg, p, xs: xs[1] - xs[1].mean(0), *shapes, **declared)
