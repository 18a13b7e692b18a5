"""Flax NNX, running the transformers with its own modules and the same weights."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


def create_module(entry, blobs):
    """Return the module for one entry of the JSON graph, with ``blobs`` as its parameters."""
    cfg, rngs, shape = entry["cfg"], nnx.Rngs(0), entry["shape"]
    match entry["type"]:
        case "Convolution":
            kernel, stride, pad, _ = entry["window"]
            sizes = blobs["weight"].shape[1::-1]
            module = nnx.Conv(*sizes, kernel, stride, padding=list(map(tuple, pad)), rngs=rngs)
            values = {"kernel": blobs["weight"].transpose(2, 3, 1, 0), "bias": blobs["bias"]}
        case "InnerProduct":
            module = nnx.Linear(*blobs["weight"].shape[::-1], rngs=rngs)
            values = {"kernel": blobs["weight"].T, "bias": blobs["bias"]}
        case "Embed":
            module = nnx.Embed(*blobs["weight"].shape, rngs=rngs)
            values = {"embedding": blobs["weight"]}
        case "LayerNorm":
            module = nnx.LayerNorm(shape[-1], epsilon=cfg["eps"], rngs=rngs)
            values = {"scale": blobs["weight"], "bias": blobs["bias"]}
        case "MultiHeadAttention":
            module = nnx.MultiHeadAttention(cfg["num_heads"], shape[-1], decode=False, rngs=rngs)
            values = {}
            for name in ("query", "key", "value", "output"):
                attribute = name.removesuffix("put")
                dense = getattr(module, attribute)
                bias = blobs.get(f"{name}_bias", np.zeros(shape[-1], np.float32))
                values[attribute] = {
                    "kernel": blobs[f"{name}_weight"].T.reshape(dense.kernel.shape),
                    "bias": bias.reshape(dense.bias.shape),
                }
        case "Bias":
            return nnx.Param(jnp.asarray(blobs["bias"]))
        case _:
            return None
    nnx.update(module, jax.tree.map(jnp.asarray, values))
    return module


def apply_layer(entry, module, x, *others):
    cfg = entry["cfg"]
    match entry["type"]:
        case "Convolution":  # XLA cancels the last transpose against the following Permute.
            return module(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        case "InnerProduct" | "LayerNorm":
            return module(x)
        case "Embed":
            return module(x.astype(jnp.int32))
        case "MultiHeadAttention":
            return module(x, mask=nnx.make_causal_mask(x[:1, :, 0]) if cfg["causal"] else None)
        case "Bias":
            return x + module[...]
        case "GELU":
            return nnx.gelu(x, approximate=cfg["approximate"])
        case "Power":
            return x * cfg["scale"] + cfg["shift"]
        case "Eltwise":
            return sum(others, x)
        case "Permute":
            return x.transpose(cfg["order"])
        case "Flatten":
            return x.reshape(entry["shape"])
        case "Reduction":
            return x.mean(cfg["axis"])
        case "Softmax":
            return nnx.softmax(x, cfg["axis"])
        case "SoftmaxWithLoss":
            labels = others[0].astype(jnp.int32)
            return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()
    raise NotImplementedError(f"the Flax side has no {entry['type']} layer")


def create_call(directory, job, variant):
    entries = json.loads((directory / f"{job}.json").read_text())["layers"]
    with np.load(directory / "weights.npz") as weights:
        modules = [
            create_module(entry, {name: weights[key] for name, key in entry["blobs"].items()})
            for entry in entries
        ]
    # Splitting once and calling `jax.jit` avoids the graph traversal in each call of `nnx.jit`.
    graph, params = nnx.split(nnx.List(modules))

    def forward(params, batch):
        blobs = dict(batch)
        for entry, module in zip(entries, nnx.merge(graph, params), strict=True):
            blobs[entry["top"]] = apply_layer(entry, module, *map(blobs.get, entry["bottoms"]))
        return blobs[entries[-1]["top"]]

    if job != "train":
        run_forward = jax.jit(forward)
        return lambda batch: np.asarray(run_forward(params, batch))
    sgd = optax.sgd(1e-6, momentum=0.9)
    carry = params, sgd.init(params)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(carry, batch):
        loss, grads = jax.value_and_grad(forward)(carry[0], batch)
        updates, optimiser_state = sgd.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), optimiser_state), loss

    def run_step(batch):
        nonlocal carry
        carry, loss = jax.block_until_ready(train_step(carry, batch))
        return np.asarray(loss)

    return run_step
