"""A report's error maps and costs, in a terminal and in a notebook."""

import pickle
import sys
import traceback
import types

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jcaffe
from jcaffe.testing import GradientCheckError, check_layer, cost
from jcaffe.testing.error_map import MAX_COLUMN_COUNT, MAX_ROW_COUNT, build_error_map
from tests.testing.planted_bugs import register_unary


def catch_failure(layer, *bottoms, **options):
    with pytest.raises(GradientCheckError) as caught:
        check_layer(layer, *bottoms, **options)
    return caught.value


@pytest.mark.parametrize("host", [False, True])
def test_traceback_maps_the_wrong_elements(host):
    factors = np.array([[1, 1, 1, -9], [1, 1.001, 1, -9]])
    error = catch_failure(
        register_unary(lambda x: x, lambda x, y, dy: dy * factors, host=host), (2, 4)
    )
    text = "".join(traceback.format_exception(error))
    assert "Their indices: axis 0: all; axis 1: 1, 3." in text
    assert "  0 ...#\n  1 .+.#\n" in text


@pytest.mark.parametrize("host", [False, True])
def test_failure_at_an_edge_sample_has_a_map(host):
    layer = register_unary(lambda x: x.clip(-6, 6), lambda x, y, dy: dy, host=host)
    assert "elements are wrong, in an array of shape (3, 4)" in repr(
        catch_failure(layer, (3, 4)).report
    )


def test_notebook_displays_the_map_with_escaped_names(monkeypatch):
    layer = register_unary(lambda x: x, lambda x, y, dy: -dy)
    error, displayed = catch_failure(layer, (2, 3), name="<img src=x>\x1b[0m"), []
    module = types.SimpleNamespace(display=displayed.append)
    monkeypatch.setitem(sys.modules, "IPython.display", module)
    assert "\x1b" not in "".join([*error._render_traceback_(), *error.__notes__])
    error._render_traceback_()
    (report,) = displayed
    page = report._repr_html_()
    assert page.count('<td title="[') == 6
    assert "<img" not in page
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@given(
    st.lists(st.sampled_from([1, 2, 7, 61]), max_size=5).filter(lambda s: np.prod(s) < 1e6),
    st.data(),
)
def test_map_is_bounded_and_shows_a_single_wrong_element(shape, data):
    element = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    actual = np.zeros(shape)
    actual[element] = 1
    error_map = build_error_map(actual, np.zeros(shape), actual > 0, 1)
    page = error_map.to_html("")
    assert page.count("title=") == page.count(f'title="{list(element)} is 1,') == 1
    assert page.count("padding:6px") <= MAX_ROW_COUNT * MAX_COLUMN_COUNT


def test_cost_counts_the_arrays_that_each_backward_reads():
    layer = jcaffe.layer("Wave", params=("gain",))(
        lambda cfg, params, x: params["gain"] * jnp.sin(jnp.sin(x))
    )
    layer.def_init(lambda cfg, key, x: {"gain": np.ones(x.shape)})

    @layer.def_backward
    def compute_gradients(cfg, params, x, y, dy):
        dx = dy * params["gain"] * jnp.cos(jnp.sin(x)) * jnp.cos(x)
        return {"gain": dy * jnp.sin(jnp.sin(x))}, dx

    report = check_layer(layer, (5, 10))
    # Autodiff saves both cosines and the outer sine. The hand-written backward reads only x.
    assert report.layers[0].cost[2:] == (200, 600)
    assert min(report.layers[0].cost[:2]) > 0
    assert repr(report).split()[-2:] == ["200", "600"]
    assert pickle.loads(pickle.dumps(report)).layers[0].cost == report.layers[0].cost


def test_cost_is_measured_once_and_only_on_display(monkeypatch):
    calls = []
    monkeypatch.setattr(cost, "_time_programs", lambda programs: calls.append(1) or [1.0, 2.0])
    report = check_layer("TanH", (3,))
    assert report.ok and not calls
    assert "2,000.000" in repr(report) and "2,000.000" in report._repr_html_()
    assert len(calls) == 1
