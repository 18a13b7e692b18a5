"""A warm start traces nothing, and never gets a stale or foreign executable."""

import functools
import os
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jcaffe
from jcaffe import _jax_internals, compile_cache, registry
from jcaffe._utils import cached_jit
from jcaffe._utils.module_state import UnknownContentError
from jcaffe._utils.program_digest import compute_program_digest
from jcaffe.data import Transform
from jcaffe.kernels import dispatch
from jcaffe.layers import relu
from jcaffe.runtime.preprocessing import RawImages, transform_on_device
from tests.conftest import ROOT
from tests.support.compare import assert_close

INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3] } } }'
X = np.float32([[-2, -1, 0], [1, 2, 3]])


@pytest.fixture
def directory(tmp_path):
    """Enables the cache in an empty directory."""
    previous = jax.config.jax_compilation_cache_dir
    (tmp_path / "cache").mkdir(0o700)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "cache"))
    compilation_cache.reset_cache()
    yield tmp_path / "cache"
    jax.config.update("jax_compilation_cache_dir", previous)
    compilation_cache.reset_cache()


def count_traces(function):
    """Return the result of ``function()``, and the number of functions that JAX traced for it."""
    events = []

    def record_event(event, seconds, **details):
        events.append(event.endswith("jaxpr_trace_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        return function(), sum(events)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def build_net(layer='type: "ReLU"', **options):
    text = f'{INPUT} layer {{ name: "y" bottom: "x" top: "y" {layer} }}'
    return jcaffe.Net.from_string(text, **options)


def apply_new_net(layer='type: "ReLU"', x=X):
    """Return the output of a new net, and whether its call traced anything."""
    net = build_net(layer)
    x = jax.device_put(x)
    y, trace_count = count_traces(lambda: net.apply({}, {}, {"x": x})[0]["y"])
    return np.asarray(y), trace_count > 0


def list_entries(directory):
    """Return jcaffe's entries, smallest first. A program has a reference and an executable."""
    return sorted(directory.glob("jcaffe-*-cache"), key=lambda path: path.stat().st_size)


def test_an_equal_net_is_not_traced_again(directory):
    for is_expected_to_trace in (True, False):
        y, is_traced = apply_new_net()
        assert_close(y, np.maximum(X, 0), 0)
        assert is_traced == is_expected_to_trace


def test_other_settings_and_shapes_get_their_own_programs(directory):
    for slope, x in ((0.5, X), (0.25, X), (0.25, X[:1])):
        y, is_traced = apply_new_net(f'type: "ReLU" relu_param {{ negative_slope: {slope} }}', x)
        assert_close(y, np.where(x > 0, x, slope * x), 0)
        assert is_traced


def test_a_stored_predictor_uses_the_new_weights(directory):
    for scale in (1, 2):
        net = build_net(
            'type: "InnerProduct" inner_product_param { num_output: 1 bias_term: false }'
        )
        predict = net.predictor({"y": {"weight": np.full((1, 3), scale, np.float32)}}, {})
        x = jax.device_put(X)
        outputs, trace_count = count_traces(functools.partial(predict, {"x": x}))
        assert_close(outputs["y"], scale * X.sum(1, keepdims=True), 0)
    assert trace_count == 0


def test_a_stored_step_depends_on_the_solver_settings(directory):
    layers = f"""{INPUT} layer {{ name: "y" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
                                 inner_product_param {{ num_output: 1 }} }}"""
    for rate, is_expected_to_trace in ((1, True), (1, False), (2, True)):
        settings = f'net_param {{ {layers} }} base_lr: {rate} lr_policy: "fixed"'
        solver = jcaffe.Solver.from_string(settings)
        first_run = solver.init()
        step = functools.partial(solver.step, first_run, {"x": X}, donate=True)
        (run, _), trace_count = count_traces(step)
        assert first_run.params["y"]["weight"].is_deleted()
        assert_close(run.params["y"]["weight"], -rate * X.sum(0, keepdims=True), 0)
        assert (trace_count > 0) == is_expected_to_trace
        assert jax.tree.map(jax.typeof, run) == jax.tree.map(jax.typeof, solver.init())


def test_an_executable_is_shared_only_by_identical_programs(directory):
    # The last program differs only in the argument that it reads.
    for name, decay, entry_count in (("a", 1, 2), ("a", 2, 3), ("b", 2, 5)):
        net = jcaffe.Net.from_string(f"""{INPUT} layer {{
            name: "{name}" type: "Scale" bottom: "x" top: "y" param {{ decay_mult: {decay} }} }}""")
        (weight_name,) = net.lr_mult[name]
        params = {key: {weight_name: np.full(3, i, np.float32)} for i, key in enumerate("ab")}
        assert_close(net.apply(params, {}, {"x": X})[0]["y"], X * params[name][weight_name], 0)
        assert len(list_entries(directory)) == entry_count


def test_static_data_of_an_argument_selects_the_program(directory):
    pixels, mean = np.zeros((1, 1, 40, 40), np.uint8), np.zeros((1, 40, 40), np.float32)
    for value in (1, 2):
        mean[0, 20, 20] = value  # NumPy omits this element when it prints the array.
        raw = RawImages(pixels, np.zeros((1, 3), np.int32), Transform(mean=mean.copy()), False)
        assert_close(cached_jit.CachedJit(transform_on_device.__wrapped__)(raw), -mean[None], 0)
    assert len(list_entries(directory)) == 4


def test_edits_to_a_custom_layer_take_effect(directory):
    helpers = types.ModuleType("helpers")
    source = """
def define_layer(offset):
    @jcaffe.layer("Edited")
    def forward(cfg, params, x):
        return helpers.transform(x) * SCALE + offset
"""
    scope = {"__name__": "notebook", "jcaffe": jcaffe, "helpers": helpers}
    exec(source, scope)
    for transform, scale, offset in ((abs, 1, 0), (abs, 1, 5), (abs, 2, 5), (lambda x: -x, 2, 5)):
        helpers.transform, scope["SCALE"] = transform, scale
        scope["define_layer"](offset)
        assert_close(apply_new_net('type: "Edited"')[0], transform(X) * scale + offset, 0)
    assert not list_entries(directory)


def test_a_replaced_backward_has_no_digest():
    layer = build_net().plan.nodes[-1].layer  # The net's own copy.
    compute_program_digest(layer)
    layer.def_backward(functools.wraps(layer.backward)(lambda *args: None))
    with pytest.raises(UnknownContentError, match="test_cached_jit"):
        compute_program_digest(layer)


def test_patches_to_jcaffe_change_or_prevent_the_digest(monkeypatch):
    plan = build_net().plan
    digest = compute_program_digest(plan)
    monkeypatch.setattr(dispatch, "MIN_SPECIALIZED_FLOPS", 1)
    assert compute_program_digest(plan) != digest
    monkeypatch.setattr(relu, "jnp", types.ModuleType("custom_numpy"))
    with pytest.raises(UnknownContentError, match="custom_numpy"):
        compute_program_digest(plan)


def test_every_built_in_layer_has_its_own_digest():
    layers = {layer for name in registry.list_types() for layer in registry.list_variants(name)}
    built_in = [layer for layer in layers if layer.forward.__module__.startswith("jcaffe.")]
    assert compute_program_digest(built_in) != compute_program_digest(built_in[::-1])


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(jax, "__version__", "99"),
        lambda patch: patch.setattr(cached_jit.jaxlib, "__version__", "99"),
        lambda patch: patch.setattr(cached_jit, "_describe_device", {}.get),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SSE4_2"),
    ],
    ids=["jax", "jaxlib", "processor", "flags"],
)
def test_another_environment_does_not_get_the_program(directory, monkeypatch, change):
    apply_new_net()
    change(monkeypatch)
    assert apply_new_net()[1] and len(list_entries(directory)) == 4


def test_jax_settings_select_the_program(directory):
    net = build_net()
    net.apply({}, {}, {"x": X})
    with jax.numpy_rank_promotion("raise"):
        net.apply({}, {}, {"x": X})
    assert len(list_entries(directory)) == 4


@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-9] + bytes(9)])
@pytest.mark.parametrize("index", [0, 1])
def test_a_corrupt_entry_is_replaced(directory, damage, index):
    apply_new_net()
    entry = list_entries(directory)[index]
    entry.write_bytes(damage(entry.read_bytes()))
    for is_expected_to_trace in (True, False):
        y, is_traced = apply_new_net()
        assert_close(y, np.maximum(X, 0), 0)
        assert is_traced == is_expected_to_trace


def test_an_entry_under_another_key_is_not_read(directory):
    compile_cache.write_entry("a" * 64, b"content")
    shutil.copy(*list_entries(directory), directory / f"jcaffe-{'b' * 64}-cache")
    assert [compile_cache.read_entry(letter * 64) for letter in "ab"] == [b"content", None]


@pytest.mark.parametrize("exposed", ["directory", "entry", "owner"])
def test_nothing_that_another_user_can_write_is_loaded(directory, monkeypatch, exposed):
    apply_new_net()
    entry = list_entries(directory)[-1]
    if exposed == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    else:
        (directory if exposed == "directory" else entry).chmod(0o770)
    assert apply_new_net()[1]


def test_a_disabled_cache_is_not_written(directory):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        apply_new_net()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not list_entries(directory)


SCRIPT = f"""
import pathlib, sys
import jax, jcaffe, numpy as np
jcaffe.compile_cache.enable()
net = jcaffe.Net.from_string('{INPUT} layer {{ type: "Power" bottom: "x" top: "y" }}')
x, events = jax.device_put(np.ones((2, 3), np.float32)), []
if "edit" in sys.argv:
    source = pathlib.Path("jcaffe/runtime/executor.py")
    source.write_text(source.read_text() + "# An edit.")
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
assert net.apply({{}}, {{}}, {{"x": x}})[0]["y"].tolist() == x.tolist()
print(any("trace" in event for event in events))
"""


def test_a_new_process_traces_only_after_an_edit_to_jcaffe(tmp_path):
    shutil.copytree(ROOT / "jcaffe", tmp_path / "jcaffe", ignore=shutil.ignore_patterns("*.h5"))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)

    def run_script(*args):
        command = [sys.executable, "-c", SCRIPT, *args]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=300)
        return output.strip() == b"True", len(list_entries(tmp_path / "jcaffe/compiled"))

    # The process that edits runs the old code, so it must store nothing under the new digest.
    results = [run_script(), run_script(), run_script("edit"), run_script()]
    assert results == [(True, 2), (False, 2), (True, 2), (True, 3)]


def test_an_unverified_jax_traces_every_program(directory, monkeypatch):
    monkeypatch.setattr(_jax_internals, "IS_VERIFIED", False)
    for _ in range(2):
        y, is_traced = apply_new_net()
        assert_close(y, np.maximum(X, 0), 0)
        assert is_traced and not list_entries(directory)
