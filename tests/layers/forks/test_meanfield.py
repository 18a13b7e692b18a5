"""MultiStageMeanfield against a lattice kept in a dict, and that lattice against a Gaussian."""

import collections

import jax
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.errors import NetError
from jcaffe.layers.forks import lattice
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal


def find_simplex(feature):
    """The corners around one point, each with its weight."""
    n = len(feature) + 1
    basis = np.array([[1] * i + [-i] + [0] * (n - 1 - i) for i in range(1, n)])
    point = (feature / np.linalg.norm(basis, axis=1) * basis.T).sum(axis=1) * n * (2 / 3) ** 0.5
    corner = n * np.round(point / n).astype(int)
    order = list(np.argsort(corner - point, kind="stable"))
    while corner.sum() > 0:
        order.insert(0, order.pop())
        corner[order[0]] -= n
    while corner.sum() < 0:
        order.append(order.pop(0))
        corner[order[-1]] += n
    corners = []
    for axis in reversed(order):
        corners.append(tuple(corner))
        corner = corner + 1 - n * (np.arange(n) == axis)
    weights = np.linalg.solve(np.vstack([np.transpose(corners)[1:], np.ones(n)]), [*point[1:], 1])
    return list(zip(corners, weights, strict=True))


def create_reference_filter(features):
    """The filter for features (P, d), as a function of values (P, C)."""
    simplices = [find_simplex(feature) for feature in features]
    padding_simplex = find_simplex(0 * features[0]) if len(features) % 4 else []

    def filter_values(values):
        grid = collections.defaultdict(float, {corner: 0.0 for corner, _ in padding_simplex})
        for corners, value in zip(simplices, values, strict=True):
            for corner, weight in corners:
                grid[corner] += weight * value
        for step in 1 - (features.shape[1] + 1) * np.eye(features.shape[1] + 1, dtype=int):
            grid = {
                vertex: value
                + (grid.get(tuple(vertex + step), 0) + grid.get(tuple(vertex - step), 0)) / 2
                for vertex, value in grid.items()
            }
        return np.array(
            [
                sum(weight * grid[vertex] for vertex, weight in corner_weights)
                for corner_weights in simplices
            ]
        )

    return filter_values


@jax.jit
def apply_lattice_filter(features, values):
    grid = lattice.build_lattice(list(features.T))
    return lattice.apply_filter(grid, values), grid.vertices


def format_layer(fields=""):
    return f'type: "MultiStageMeanfield" multi_stage_meanfield_param {{ {fields} }}'


def create_zero_bottoms(scores=(1, 2, 4, 5), guess=(1, 2, 4, 5), image=(1, 3, 4, 5)):
    return map(np.zeros, (scores, guess, image))


def test_meanfield_matches_loops():
    unaries, guesses, images = (
        sample_normal(2, 3, 5, 7),
        sample_normal(2, 3, 5, 7, seed=1),
        sample_normal(2, 4, 5, 7),
    )
    fields = "num_iterations: 3 theta_alpha: 5.3 theta_beta: 0.9 theta_gamma: 1.3"
    layer = OneLayer(format_layer(fields), unaries, guesses, images)
    blobs = {name: blob[0, 0] for name, blob in layer.blobs.items()}
    positions = np.indices((5, 7))[::-1].reshape(2, -1).T
    for actual, unary, y, image in zip(layer.run_jcaffe(), unaries, guesses, images, strict=True):
        blurs = {
            "spatial": create_reference_filter(positions / 1.3),
            "bilateral": create_reference_filter(
                np.hstack([positions / 5.3, image[:3].reshape(3, -1).T / 0.9])
            ),
        }
        for _ in range(3):
            q = (np.exp(y) / np.exp(y).sum(axis=0)).reshape(3, -1).T
            message = sum(blobs[k] @ (f(q) / f(np.ones((35, 1)))).T for k, f in blurs.items())
            y = unary - (blobs["compatibility"] @ message).reshape(y.shape)
        assert_close(actual, y, 1e-5)


@pytest.mark.parametrize(
    ("scale", "min_count", "max_count"), [(2, 1, 1125), (9, 1126, 4500), (40, 4501, 18000)]
)
def test_lattice_matches_reference_in_every_size_bucket(scale, min_count, max_count):
    features, values = sample_normal(5999, 2) * scale, sample_normal(5999, 2, seed=1)
    actual, count = apply_lattice_filter(features, values)
    assert min_count <= count <= max_count
    assert_close(actual, create_reference_filter(features)(values), 1e-4)


def test_lattice_filter_approximates_unit_gaussian():
    features = sample_normal(5999, 2) * 2
    values = np.float32(np.stack([np.sin(features.sum(axis=1)), np.ones(5999)], axis=1))
    actual = np.asarray(apply_lattice_filter(features, values)[0])[:200]

    def compute_error(std):
        distances = ((features[:200, None] - features) ** 2).sum(axis=2)
        exact = np.exp(-distances / std**2 / 2) @ values
        return np.abs(actual[:, 0] / actual[:, 1] - exact[:, 0] / exact[:, 1]).mean()

    assert compute_error(1) < 0.03 < min(compute_error(0.8), compute_error(1.2))


def get_initial_weights(fields, root):
    params, _ = OneLayer(format_layer(fields), *create_zero_bottoms(), root=root).net.init(
        jax.random.key(0)
    )
    return [blob[0, 0].tolist() for blob in params["it"].values()]


def test_weights_initialize_from_string_file_or_scalar(tmp_path):
    numbers, potts = "spatial_filter_weight: 3 bilateral_filter_weight: 5", [[-1, 0], [0, -1]]
    assert get_initial_weights(numbers, tmp_path) == [[[3, 0], [0, 3]], [[5, 0], [0, 5]], potts]
    (tmp_path / "spatial.par").write_bytes(b"\xef\xbb\xbf1.5\r\n\t2 9")
    (tmp_path / "bilateral.par").write_text("7")
    listed = numbers + ' bilateral_filter_weights_str: "4 6"'
    assert get_initial_weights(listed, tmp_path) == [[[1.5, 0], [0, 2]], [[4, 0], [0, 6]], potts]
    with pytest.raises(NetError, match=r"bilateral\.par must hold a finite number for each of 2"):
        get_initial_weights(numbers, tmp_path)


def test_a_v1_net_loads_its_blobs_in_the_forks_order(tmp_path):
    head = """input: ["u", "image"] input_dim: [1, 2, 4, 5, 1, 3, 4, 5]"""
    blobs = "".join(
        f"blobs {{ num: 1 channels: 1 height: 2 width: 2 data: [{i}, 0, 7, 0] }}" for i in range(3)
    )
    layer = 'name: "crf" type: MULTI_STAGE_MEANFIELD bottom: ["u", "u", "image"] top: "y"'
    trained = Net.from_string(f"{head} layers {{ {layer} {blobs} }}")
    trained.save(tmp_path / "crf.caffemodel", *trained.init(jax.random.key(0)))
    params, _ = Net.from_string(f"{head} layers {{ {layer} }}").load(tmp_path / "crf.caffemodel")
    for i, name in enumerate(("spatial", "bilateral", "compatibility")):
        assert params["crf"][name].tolist() == [[[[i, 0], [7, 0]]]]


@pytest.mark.parametrize(
    ("fields", "shapes", "error_pattern"),
    [
        ("num_iterations: 0", {}, "num_iterations must be positive"),
        ("theta_beta: 0", {}, "theta_beta must be positive"),
        ('spatial_filter_weights_str: "3, 3"', {}, "spatial_filter_weights_str must hold numbers"),
        ("forced_spatial_filter_weight: 1", {}, "forced_spatial_filter_weight"),
        ("", {"guess": (1, 3, 4, 5)}, "same shape"),
        ("", {"image": (1, 1, 4, 5)}, "3 channels"),
        ("", {"image": (1, 3, 5, 4)}, "height and width"),
    ],
)
def test_invalid_config_is_rejected(fields, shapes, error_pattern):
    with pytest.raises(NetError, match=error_pattern):
        OneLayer(format_layer(fields), *create_zero_bottoms(**shapes))
