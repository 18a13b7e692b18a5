"""Writes one net's jobs into a directory, in the format that each side reads."""

import dataclasses
import json

import jax
import numpy as np

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.layers import attention
from jcaffe.layers.windows import make_convolution_window, make_pooling_window

# `base_lr` is small enough for every net to stay finite on random data.
SOLVER = 'net: "{}" base_lr: 1e-6 momentum: 0.9 lr_policy: "fixed" max_iter: 1000000000'


def write_workload(net, directory, batch_size=None):
    """Write the weights, and a prototxt, a JSON graph and a batch for each of the three jobs."""
    rng = np.random.default_rng(0)
    axis = int(any(node.layer.type == "LSTM" for node in net.plan.nodes))  # LSTM is time-major.

    def resize_batch(size):
        shapes = {name: (*s[:axis], size, *s[axis + 1 :]) for name, s in net.inputs.items()}
        resized_net = net.replace(shapes=shapes)
        return jcaffe.Net.from_layers(resized_net.top(net.outputs[0]), name=net.name)

    forward = resize_batch(batch_size or next(iter(net.inputs.values()))[axis])
    jobs = {"forward": forward, "single": resize_batch(1), "train": add_loss(forward)}
    params, state = generate_weights(forward, rng)
    forward.save(directory / "weights.caffemodel", params, state)
    arrays = {
        f"{i}": np.asarray(s.read(params, state)) for i, s in enumerate(forward.plan.parameter_refs)
    }
    np.savez(directory / "weights.npz", **arrays)
    keys = {ref.owner: f"{i}" for i, ref in enumerate(forward.plan.parameter_refs)}
    for job, job_net in jobs.items():
        (directory / f"{job}.prototxt").write_text(job_net.to_prototxt())
        (directory / f"{job}.json").write_text(json.dumps(describe_graph(job_net, keys)))
        np.savez(directory / f"{job}.npz", **generate_inputs(job_net, rng))
    (directory / "solver.prototxt").write_text(SOLVER.format(directory / "train.prototxt"))


def add_loss(net):
    """Replace a final Softmax with its loss, or else append a EuclideanLoss."""
    last = net.plan.nodes[-1]
    if last.layer.type == "Softmax":
        shape = net.shapes[last.tops[0]]
        axis = last.cfg.axis % len(shape)
        label = L.Input(shape=shape[:axis] + shape[axis + 1 :], name="label")
        scores = net.top(last.bottoms[0])
        loss = L.SoftmaxWithLoss(scores, label, softmax_param={"axis": axis}, name="loss")
    else:
        target = L.Input(shape=net.shapes[last.tops[0]], name="target")
        loss = L.EuclideanLoss(net.top(last.tops[0]), target, name="loss")
    return jcaffe.Net.from_layers(loss, phase="train", name=net.name)


def generate_weights(net, rng):
    """Generate weights that keep activations near 1, regardless of the net's fillers."""
    params, state = jax.tree.map(
        lambda blob: np.zeros(blob.shape, np.float32), jax.eval_shape(net.init, jax.random.key(0))
    )
    for ref in net.plan.parameter_refs:
        blob = ref.read(params, state)
        if ref.kind == "param" and blob.ndim > 1:
            blob[...] = rng.standard_normal(blob.shape, np.float32) * (1.5 / blob[0].size) ** 0.5
        elif ref.kind == "state" and ref.name != "mean":
            blob[...] = 1
        elif ref.kind == "param":
            blob[...] = rng.uniform(-0.1, 0.1, blob.shape) + 0.9 * (not ref.name.endswith("bias"))
    return params, state


def generate_inputs(net, rng):
    batch = {name: rng.standard_normal(shape, np.float32) for name, shape in net.inputs.items()}
    for node in net.plan.nodes:
        if node.layer.type == "Embed" and (tokens := node.bottoms[0]) in batch:
            batch[tokens] = np.float32(rng.integers(node.cfg.input_dim, size=batch[tokens].shape))
    if "label" in batch:
        batch["label"] = np.float32(batch["label"] > 0)
    if "cont" in batch:
        batch["cont"][0], batch["cont"][1:] = 0, 1
    return batch


def describe_graph(net, keys):
    """Describe the layers with explicit windows, and with each Scale merged into its BatchNorm."""
    layers = []
    for node in net.plan.nodes:
        if node.layer.data:
            continue
        layer_type, cfg, window = node.layer.type, node.cfg, None
        size = net.shapes[node.bottoms[0]][2:]
        if layer_type == "SoftmaxWithLoss":
            cfg = cfg[0]
        if layer_type in ("Convolution", "Deconvolution", "Pooling"):
            window = (
                make_pooling_window(cfg, size)
                if layer_type == "Pooling"
                else make_convolution_window(cfg, 2)
            )
        names = BLOB_NAMES.get(layer_type, ("weight", "bias"))
        blobs = {
            name: keys[ref.owner] for name, ref in zip(names, node.parameter_refs, strict=False)
        }
        if layer_type == "Scale" and layers[-1]["type"] == "BatchNorm":
            layers[-1]["blobs"].update(blobs)
            layers[-1]["top"] = node.tops[0]
            continue
        layers.append(
            {
                "type": layer_type,
                "cfg": dataclasses.asdict(cfg) if dataclasses.is_dataclass(cfg) else {},
                "window": window,
                "bottoms": node.bottoms,
                "top": node.tops[0],
                "shape": net.shapes[node.tops[0]],
                "in_place": node.spec.top[0] == node.spec.bottom[0],
                "blobs": blobs,
            }
        )
    return {"inputs": list(net.inputs), "layers": layers}


BLOB_NAMES = {
    "BatchNorm": ("mean", "variance"),
    "Bias": ("bias",),
    "LSTM": ("w_x", "bias", "w_h"),
    "MultiHeadAttention": attention.BLOB_NAMES,
}
