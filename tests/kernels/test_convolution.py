"""Tests each convolution algorithm against a NumPy loop over the kernel offsets."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcaffe.kernels import convolution, dispatch
from jcaffe.kernels.cpu import im2col, scheduling, winograd
from jcaffe.kernels.window import Window


def compute_reference(x, w, dy, window, groups):
    """Compute y, dx and dw in float64."""
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    padded_x = np.pad(x, [(0, 0), *window.pad, (0, 0)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded_x), np.zeros_like(w)
    o, c = w.shape[0] // groups, w.shape[1]
    for group in range(groups):
        input_channels, output_channels = (
            slice(group * c, (group + 1) * c),
            slice(group * o, (group + 1) * o),
        )
        for offset in np.ndindex(window.kernel):
            axes = zip(offset, window.dilation, window.stride, dy.shape[1:-1], strict=True)
            x_index = (
                slice(None),
                *(slice(q * d, q * d + s * n, s) for q, d, s, n in axes),
                input_channels,
            )
            w_index = (output_channels, slice(None), *offset)
            y[..., output_channels] += padded_x[x_index] @ w[w_index].T
            dx[x_index] += dy[..., output_channels] @ w[w_index]
            dw[w_index] = dy[..., output_channels].reshape(-1, o).T @ padded_x[x_index].reshape(
                -1, c
            )
    crop = (slice(low, low + n) for (low, _), n in zip(window.pad, x.shape[1:-1], strict=True))
    return y, dx[(slice(None), *crop)], dw


def create_case(size, c, o, kernel, stride=1, pad=0, dilation=1, groups=1, n=2, dtype=np.float32):
    kernel, stride, pad, dilation = (
        tuple(np.broadcast_to(v, len(size)).tolist()) for v in (kernel, stride, pad, dilation)
    )
    window = Window(kernel, stride, tuple(zip(pad, pad, strict=True)), dilation)
    shapes = (n, *size, c), (o, c // groups, *kernel), (n, *window.compute_output_size(size), o)
    rng = np.random.default_rng(0)
    return *(rng.standard_normal(shape).astype(dtype) for shape in shapes), window, groups


def create_forward_backward(window, groups, **options):
    def compute_outputs(x, w, dy):
        with jax.default_matmul_precision("highest"):
            return (
                convolution.convolve(x, w, window, groups, **options),
                convolution.compute_input_gradient(dy, w, window, groups, x.shape[1:-1], **options),
                convolution.compute_weight_gradient(x, dy, window, groups, **options),
            )

    return compute_outputs


def assert_close(actual, expected, tolerance=2e-5):
    for name, a, b in zip(("y", "dx", "dw"), actual, expected, strict=True):
        atol = tolerance * np.abs(b).max()
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=0, atol=atol, err_msg=name)


def check_kernels(x, w, dy, window, groups, platform, tolerance=2e-5):
    with dispatch.force_platform(platform):
        actual = jax.jit(create_forward_backward(window, groups))(x, w, dy)
    assert {a.dtype for a in actual} == {x.dtype}
    assert_close(actual, compute_reference(x, w, dy, window, groups), tolerance)


CASES = {
    "1x1": lambda **k: create_case((5, 7), 6, 4, 1, **k),
    "1x1 in several products": lambda **k: create_case((21, 30), 4, 6, 1, **k),
    "1x1 strided": lambda **k: create_case((6, 7), 5, 4, 1, 2, (0, 1), **k),
    "few input channels": lambda **k: create_case((13, 12), 3, 20, (5, 4), (2, 3), (2, 1), **k),
    "direct dilated": lambda **k: create_case((9, 8), 17, 18, 3, 1, (2, 3), (2, 3), **k),
    "padding beyond the kernel": lambda **k: create_case((4, 5), 18, 7, 2, 1, 3, **k),
    "winograd 3x3": lambda **k: create_case((15, 18), 64, 72, 3, 1, (1, 0), **k),
    "winograd 5x5": lambda **k: create_case((11, 16), 48, 56, 5, 1, 2, **k),
    "winograd dilated": lambda **k: create_case((23, 19), 64, 72, 3, 1, (2, 0), (2, 3), n=6, **k),
    "few output channels": lambda **k: create_case((7, 13), 8, 11, (3, 2), (2, 1), 1, **k),
    "kn2row": lambda **k: create_case((4, 9), 19, 3, (3, 2), 1, (5, 0), (5, 2), **k),
    "dy shifted vertically": lambda **k: create_case(
        (9, 8), 18, 5, (3, 4), (1, 2), (0, 2), (2, 1), **k
    ),
    "dy shifted horizontally": lambda **k: create_case(
        (9, 8), 6, 7, (4, 3), (3, 1), (1, 3), (1, 2), **k
    ),
    "winograd after subpixel": lambda **k: create_case((30, 32), 40, 96, 6, 2, 2, **k),
    "winograd 1x5": lambda **k: create_case((9, 20), 128, 128, (1, 5), 1, (0, 2), **k),
    "winograd after padded subpixel": lambda **k: create_case((29, 30), 40, 96, 5, 2, 2, **k),
    "winograd in groups": lambda **k: create_case((15, 14), 128, 128, 3, 1, 1, groups=2, **k),
    "winograd in merged groups": lambda **k: create_case((16, 16), 32, 32, 5, 1, 2, groups=4, **k),
    "depthwise": lambda **k: create_case((11, 6), 5, 5, 3, 1, 1, groups=5, **k),
    "depthwise strided": lambda **k: create_case(
        (19, 8), 5, 5, (3, 4), 2, 1, (2, 1), groups=5, **k
    ),
    "channel multiplier": lambda **k: create_case((5, 6), 4, 8, 3, 2, 1, groups=4, **k),
    "few groups": lambda **k: create_case((5, 6), 64, 66, 2, groups=2, **k),
    "many groups": lambda **k: create_case((5, 6), 160, 160, 3, (1, 2), 1, groups=20, **k),
    "no spatial axis": lambda **k: create_case((), 6, 4, 1, groups=2, **k),
    "1-D": lambda **k: create_case((17,), 3, 4, 4, 3, 2, 2, **k),
    "3-D": lambda **k: create_case((4, 5, 6), 3, 4, (2, 3, 2), (1, 2, 3), (1, 0, 1), **k),
}


@functools.cache
def compile_case(name, platform="cpu", allow_winograd=True):
    """Return the compiled ``(x, w, dy) -> (y, dx, dw)``, and the kernel modules that it uses."""
    x, w, dy, window, groups = CASES[name]()
    with dispatch.force_platform(platform):
        traced = jax.jit(
            create_forward_backward(window, groups, allow_winograd=allow_winograd)
        ).trace(x, w, dy)
        lowered = traced.lower()
    modules = re.findall(r"jcaffe/kernels/(?:cpu/)?([\w/]+)\.py", lowered.as_text(debug_info=True))
    return lowered.compile(), set(modules)


def apply_pattern(pattern, values):
    """Transform normally distributed (N, *size, C) ``values`` into the named ``pattern``."""
    rng = np.random.default_rng(1)
    if pattern == "sparse":
        pixels = rng.random((*values.shape[:-1], 1)) < 0.04
        channels = np.arange(values.shape[-1]) < values.shape[-1] // 2  # Other groups stay zero.
        return values * (pixels & channels | (rng.random(pixels.shape) < 0.01))
    if pattern == "constant":
        return np.broadcast_to(values[(slice(0, 1),) * (values.ndim - 1)], values.shape).copy()
    if pattern == "letterboxed":
        rows = np.indices(values.shape)[1]
        return values * (np.abs(rows - values.shape[1] // 2) <= 1)
    assert pattern == "wide range"
    return values * np.float32(10.0 ** rng.choice([-20, 0, 0, 0, 6, 30], (*values.shape[:-1], 1)))


WINOGRAD_CASES = [name for name in CASES if name.startswith("winograd")]


@pytest.mark.parametrize("platform", ["cpu", dispatch.XLA])
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_reference(name, platform):
    x, w, dy, window, groups = CASES[name]()
    assert_close(
        compile_case(name, platform)[0](x, w, dy), compute_reference(x, w, dy, window, groups)
    )


def test_cases_cover_every_kernel():
    modules = {name: compile_case(name)[1] for name in CASES}
    assert [name for name in CASES if "winograd" in modules[name]] == WINOGRAD_CASES
    expected = {
        "1x1": "im2col",
        "few input channels": "direct",
        "few output channels": "direct",
        "padding beyond the kernel": "direct",
        "kn2row": "kn2row",
        "winograd dilated": "dilated",
        "winograd after padded subpixel": "subpixel",
        "depthwise strided": "depthwise",
        "many groups": "grouped",
        "3-D": "xla/convolution",
    }
    assert all(module in modules[name] for name, module in expected.items())


@pytest.mark.parametrize("pattern", ["sparse", "constant", "letterboxed", "wide range"])
@pytest.mark.parametrize("name", CASES)
def test_structured_inputs_match_reference_with_exact_zeros(name, pattern):
    x, w, dy, window, groups = CASES[name]()
    x, dy = apply_pattern(pattern, x), apply_pattern(pattern.replace("wide range", "sparse"), dy)
    actual, expected = compile_case(name)[0](x, w, dy), compute_reference(x, w, dy, window, groups)
    assert_close(actual, expected)
    for result, reference in zip(actual[:2], expected[:2], strict=True):
        is_zero = reference == 0
        assert is_zero.any() or name not in WINOGRAD_CASES or pattern != "sparse"
        assert not np.asarray(result)[is_zero].any()


@pytest.mark.parametrize("name", CASES)
def test_direct_convolution_error_is_relative_to_each_window(name):
    x, w, dy, window, groups = CASES[name]()
    compiled, modules = (
        compile_case(name, "cpu", False) if name in WINOGRAD_CASES else compile_case(name)
    )
    assert "winograd" not in modules
    x, dy = apply_pattern("wide range", x), apply_pattern("sparse", dy)
    scales = compute_reference(abs(x), abs(w), abs(dy), window, groups)
    results = zip(
        compiled(x, w, dy), compute_reference(x, w, dy, window, groups), scales, strict=True
    )
    for actual, expected, scale in results:
        assert (abs(actual - expected) <= 2e-6 * scale).all()


@pytest.mark.parametrize(
    ("c", "o", "kernel", "groups"),
    [
        (3, 16, 3, 1),
        (4, 8, 6, 1),
        (8, 4, 7, 1),
        (16, 8, 5, 1),
        (32, 2, 3, 1),
        (64, 64, 3, 1),
        (64, 64, 3, 8),
    ],
)
def test_direct_convolution_preserves_ties(c, o, kernel, groups):
    x, w, _, window, _ = create_case((20, 21), c, o, kernel, groups=groups)
    convolve = functools.partial(
        convolution.convolve, window=window, groups=groups, allow_winograd=False
    )
    with dispatch.force_platform("cpu"):
        y = np.asarray(jax.jit(convolve)(apply_pattern("constant", x), w))
    assert (y == y[0, 0, 0]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("platform", ["cpu", dispatch.XLA])
@pytest.mark.parametrize("name", CASES)
def test_non_finite_values_do_not_cross_images_or_groups(name, platform, value):
    x, w, dy, window, groups = CASES[name]()
    expected = compute_reference(x, w, dy, window, groups)
    x[0, ..., 0] = dy[0, ..., 0] = value
    y, dx, dw = map(np.array, compile_case(name, platform)[0](x, w, dy))
    o, c = w.shape[0] // groups, w.shape[1]
    affected_slices = (np.s_[0, ..., :o], np.s_[0, ..., :c], np.s_[:o])
    for actual, reference, affected in zip((y, dx, dw), expected, affected_slices, strict=True):
        assert not np.isfinite(actual[affected]).all()
        actual[affected] = reference[affected]
    assert_close((y, dx, dw), expected)


def test_derivative_is_not_masked_at_zero_windows():
    x, w, dy, window, groups = CASES["winograd 3x3"]()
    with dispatch.force_platform("cpu"):
        gradient = jax.grad(lambda x: jnp.vdot(convolution.convolve(x, w, window), dy))
        dx = jax.jit(gradient)(np.zeros_like(x))
    np.testing.assert_allclose(dx, compute_reference(x, w, dy, window, groups)[1], atol=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_matches_reference(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, dilation = (rng.integers(1, limit, 2) for limit in (5, 4, 3))
    size = tuple((dilation * (kernel - 1) + rng.integers(1, 7, 2)).tolist())
    groups = int(rng.choice([1, 1, 2, 6]))
    c, o = (groups * rng.choice([1, 3, 17], 2)).tolist()
    check_kernels(
        *create_case(size, c, o, kernel, stride, rng.integers(0, 3, 2), dilation, groups), "cpu"
    )


@pytest.mark.parametrize("name", ["winograd 3x3", "depthwise"])
def test_bfloat16_and_float64_match_reference(name):
    check_kernels(*CASES[name](dtype=jnp.bfloat16), "cpu", tolerance=2**-8)
    with jax.enable_x64():
        check_kernels(*CASES[name](dtype=np.float64), "cpu", tolerance=1e-12)


@pytest.mark.parametrize(
    ("shape", "n"),
    [
        (((16, 14), 64, 64, 3), 48),
        (((53, 14), 64, 64, 3), 23),  # No efficient chunk size divides the band count.
        (((9, 40), 3, 4, 3), 48),
        (((101, 9), 9, 5, 3), 2),
        (((107, 9), 5, 9, 3, 2), 2),
    ],
)
def test_large_inputs_are_chunked(shape, n, monkeypatch):
    monkeypatch.setattr(scheduling, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(im2col, "CHUNK_ELEMENTS", 1000)
    x, w, dy, window, groups = create_case(*shape, pad=1, n=n)
    with dispatch.force_platform("cpu"):
        assert "scan" in str(jax.make_jaxpr(create_forward_backward(window, groups))(x, w, dy))
        compiled = jax.jit(create_forward_backward(window, groups)).lower(x, w, dy).compile()
    expected = compute_reference(x, w, dy, window, groups)
    assert_close(compiled(x, w, dy), expected)
    x[1::2] = dy[1::2] = np.nan
    for actual, reference in zip(compiled(x, w, dy)[:2], expected[:2], strict=True):
        np.testing.assert_allclose(actual[::2], reference[::2], atol=2e-5 * abs(reference).max())


@pytest.mark.parametrize("points", winograd.INTERPOLATION_POINTS)
def test_winograd_matrices_correlate(points):
    rng = np.random.default_rng(points)
    for taps in range(1, points + 1):
        a, g, bt = winograd.build_transform_matrices(points + 1 - taps, taps)
        d, kernel = rng.standard_normal(points), rng.standard_normal(taps)
        np.testing.assert_allclose(a.T @ (g @ kernel * (bt @ d)), np.correlate(d, kernel))


@pytest.mark.parametrize("name", ["winograd 3x3", "depthwise strided", "many groups"])
def test_autodiff_under_vmap_matches_reference(name):
    x, w, dy, window, groups = CASES[name]()

    def compute_vjp(x):
        y, pullback = jax.vjp(
            lambda x, w: create_forward_backward(window, groups)(x, w, dy)[0], x, w
        )
        return y, *pullback(dy)

    with dispatch.force_platform("cpu"):
        actual = jax.jit(jax.vmap(compute_vjp))(np.stack([-x, x]))
    assert_close([a[1] for a in actual], compute_reference(x, w, dy, window, groups))


@pytest.mark.parametrize("name", CASES)
def test_exports_with_a_symbolic_batch(name):
    x, w, dy, window, groups = CASES[name]()
    (n,) = jax.export.symbolic_shape("n")
    x_spec, dy_spec = (jax.ShapeDtypeStruct((n, *a.shape[1:]), a.dtype) for a in (x, dy))
    with dispatch.force_platform("cpu"):
        exported = jax.export.export(jax.jit(create_forward_backward(window, groups)))(
            x_spec, w, dy_spec
        )
    assert [a.shape for a in exported.out_avals] == [dy_spec.shape, x_spec.shape, w.shape]


def test_accelerators_lower_to_three_xla_convolutions():
    x, w, dy, window, groups = CASES["winograd 3x3"]()
    traced = jax.jit(create_forward_backward(window, groups)).trace(x, w, dy)
    for name, convolution_count in [("cuda", 3), ("tpu", 3), ("cpu", 0)]:
        text = traced.lower(lowering_platforms=(name,)).as_text()
        assert text.count("stablehlo.convolution") == convolution_count


def test_chunks_under_autodiff_and_shard_map(monkeypatch):
    monkeypatch.setattr(scheduling, "CHUNK_ELEMENTS", 1000)
    x, w, dy, window, groups = create_case((16, 14), 64, 64, 3, pad=1, n=48)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("items",))
    batch_spec = jax.P("items")

    @jax.shard_map(mesh=mesh, in_specs=(batch_spec, jax.P()), out_specs=batch_spec)
    def forward(x, w):
        return create_forward_backward(window, groups)(x, w, dy)[0]

    def compute_vjp(x, w):
        y, pullback = jax.vjp(forward, x, w)
        return y, *pullback(dy)

    with dispatch.force_platform("cpu"):
        assert_close(jax.jit(compute_vjp)(x, w), compute_reference(x, w, dy, window, groups))
