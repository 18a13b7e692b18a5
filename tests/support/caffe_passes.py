"""Runs a forward and a backward pass of a `Sample` in real Caffe and in jcaffe.

Each result has the loss and, by name, every blob (``data``), its gradient (``diff``), each layer's
blobs after the pass (``weights``) and their gradients (``dweights``).
"""

import tempfile

import jax
import numpy as np

from tests.support import real_caffe

_CAFFE_SCRIPT = """
    result = []
    for name, text, phase, inputs, weights in given:
        print("running", name, file=sys.stderr)
        with open("net.prototxt", "w") as file:
            file.write(text)
        net = caffe.Net("net.prototxt", caffe.TRAIN if phase == "train" else caffe.TEST)
        for layer, values in weights.items():
            assert [b.data.shape for b in net.params[layer]] == [v.shape for v in values], name
            for blob, value in zip(net.params[layer], values):
                blob.data[...] = value
        for blob, value in inputs.items():
            net.blobs[blob].data[...] = value
        net._forward(0, len(net.layers) - 1)
        data = {k: b.data.copy() for k, b in net.blobs.items()}
        loss = sum(w * data[k].sum(dtype=float) for k, w in net.blob_loss_weights.items() if w)
        net._backward(len(net.layers) - 1, 0)
        names = [k for k in data if "_split_" not in k]
        result.append({
            "loss": np.float32(loss),
            "data": {k: data[k] for k in names},
            "diff": {k: net.blobs[k].diff.copy() for k in names},
            "weights": {k: [b.data.copy() for b in v] for k, v in net.params.items()},
            "dweights": {k: [b.diff.copy() for b in v] for k, v in net.params.items()},
        })
"""

# Inputs are of order 1. A much smaller array, such as the gradient of a bias before a BatchNorm,
# results from cancellation and has the rounding errors of terms at least this large.
MIN_SCALE = 0.05


def run_in_caffe(samples):
    jobs = [sample[:5] for sample in samples]
    with tempfile.TemporaryDirectory() as directory:
        return real_caffe.run_python(_CAFFE_SCRIPT, jobs, cwd=directory)


def run_in_jcaffe(sample, net, shapes):
    """``shapes`` has each blob's shape, because shapes after a Filter depend on the data."""
    # Caffe's diff of a blob that is modified in place belongs to its first value.
    first_versions = {}
    for node in net.plan.nodes:
        for name, blob in zip(node.spec.top, node.tops, strict=True):
            first_versions.setdefault(name, blob)

    def forward(params, nudges, state, inputs):
        options = {"outputs": list(first_versions), "nudges": nudges, "key": jax.random.key(0)}
        result = net.run(params, state, inputs, loss=True, **options)
        return result.loss, (result.outputs, result.state)

    loss_and_grad = jax.value_and_grad(forward, argnums=(0, 1), has_aux=True)
    params, state = sample.get_params_and_state(net)
    nudges = {blob: np.zeros(shapes[name], np.float32) for name, blob in first_versions.items()}
    is_split = any(node.layer.splits_program for node in net.plan.nodes)
    run = loss_and_grad if is_split else jax.jit(loss_and_grad)
    (loss, (data, state)), (dparams, diff) = run(params, nudges, state, sample.inputs)

    def group_by_layer(params, state):
        return {
            node.name: [
                np.reshape(ref.read(params, state), ref.shape)
                for ref in node.parameter_refs
                if ref.kind != "carry"
            ]
            for node in net.plan.nodes
            if node.parameter_refs
        }

    return {
        "loss": loss,
        "data": data,
        "diff": {name: diff[blob] for name, blob in first_versions.items()},
        "weights": group_by_layer(params, state),
        "dweights": group_by_layer(dparams, jax.tree.map(np.zeros_like, state)),
    }


def _find_blobs_without_gradients(net):
    """Return the blobs with no trainable weight upstream. Caffe skips their gradients."""
    trained, untrained = set(), set()
    for node in net.plan.nodes:
        is_trainable = any(ref.kind == "param" and ref.lr_mult for ref in node.parameter_refs)
        if is_trainable or not trained.isdisjoint(node.bottoms):
            trained.update(node.tops)
        else:
            untrained.update(node.spec.top)
    return untrained


def assert_matches_caffe(sample, expected):
    """Assert that jcaffe's arrays match Caffe's in shape, and in value to 1e-4 of their scale."""
    net = sample.build_net()
    actual = run_in_jcaffe(
        sample, net, {name: value.shape for name, value in expected["data"].items()}
    )
    skipped = {
        *sample.skipped_gradients,
        *(() if net.plan.force_backward else _find_blobs_without_gradients(net)),
    }
    actual, expected = (
        {**result, "diff": {k: v for k, v in result["diff"].items() if k not in skipped}}
        for result in (actual, expected)
    )
    assert jax.tree.structure(actual) == jax.tree.structure(expected), sample.text
    loss_scale = sum(
        np.abs(w * expected["data"][k]).sum() for k, w in net.plan.loss_weights.items()
    )
    for (path, expected_array), actual_array in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True
    ):
        scale = np.abs(expected_array).max(
            initial=loss_scale if path[0].key == "loss" else MIN_SCALE
        )
        message = f"{sample.text}\n{sample.name}{jax.tree_util.keystr(path)}"
        assert (
            np.shape(actual_array) == expected_array.shape and np.isfinite(expected_array).all()
        ), message
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=0, atol=1e-4 * scale, err_msg=message
        )
