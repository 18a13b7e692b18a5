"""Seeded random nets that real Caffe 1.0 accepts: one layer, or a small graph.

With ``heads``, every output that has a gradient is part of the loss.
"""

import math

from tests.support.draft import NetBuilder, QuotedString
from tests.support.random_layers import LAYER_GENERATORS

LAYER_TYPES = sorted(LAYER_GENERATORS)

# These layers alias their bottom's memory in Caffe, which loses gradients when one follows another,
# and overwrites the top's gradient when one follows an in-place layer.
ALIASING_TYPES = ("Flatten", "Reshape", "Concat", "Slice")
HIDDEN_TYPES = (
    *("Convolution", "InnerProduct", "Pooling") * 2,
    *("Deconvolution", "LRN", "BatchNorm", "Scale", "Bias", "PReLU", "ReLU", "ELU", "TanH"),
    *("Softmax", "Eltwise", "Split", "Crop", "Tile", "Dropout", *ALIASING_TYPES),
)
# Caffe's backward for these does not read the top, which an in-place layer overwrites.
LINEAR_TYPES = ("Convolution", "Deconvolution", "InnerProduct", "Bias")
IN_PLACE_TYPES = ("ReLU", "ReLU", "PReLU", "Sigmoid", "TanH")


def generate_layer_sample(layer_type, seed, *, heads=True):
    """Return a `Sample` of one layer type, with the auxiliary layers that it needs."""
    builder, (generate_layer, ranks) = (
        NetBuilder(f"{layer_type}-{seed}"),
        LAYER_GENERATORS[layer_type],
    )
    generate_layer(
        builder, layer_type, builder.add_random_input(builder.sample_shape(builder.choice(ranks)))
    )
    return builder.build_sample(heads=heads)


def generate_graph_sample(seed, *, heads=True):
    """Return a `Sample` with branches, in-place layers, shared and frozen weights and losses."""
    builder = NetBuilder(f"graph-{seed}")
    builder.force_backward = builder.sample_bool()
    blobs = [builder.add_random_input(builder.sample_shape(4))]
    for layer_type in (
        builder.choice(LINEAR_TYPES[:2]),
        *builder.choices(HIDDEN_TYPES, k=builder.randint(3, 5)),
    ):
        generate_layer, ranks = LAYER_GENERATORS[layer_type]
        candidates = [
            b
            for b in blobs
            if len(builder.get_shape(b)) in ranks and math.prod(builder.get_shape(b)) < 2000
        ]
        if layer_type in ALIASING_TYPES:
            rewritten = {
                top for layer in builder.layers for top in layer["top"] if top in layer["bottom"]
            }
            candidates = [blob for blob in candidates if blob not in rewritten]
        if candidates:
            generate_layer(
                builder,
                layer_type,
                candidates[-1] if builder.sample_bool() else builder.choice(candidates),
            )
            blobs += _add_net_features(builder, builder.layers[-1])
    _merge_branches(builder, blobs)
    if heads and (scores := [blob for blob in blobs if len(builder.get_shape(blob)) > 1]):
        LAYER_GENERATORS["SoftmaxWithLoss"][0](builder, "SoftmaxWithLoss", builder.choice(scores))
    return builder.build_sample(heads=heads)


def _add_net_features(builder, layer):
    """Add random net-level features to ``layer``. Return the blobs for later layers."""
    layer_type, tops = (
        layer["type"],
        [top for top in layer["top"] if top not in builder.loss_excluded_blobs],
    )
    if layer_type in ALIASING_TYPES:
        return [builder.add_layer("TanH", [top]) for top in tops]
    if layer_type in LINEAR_TYPES[:3] and len(tops) == 1:
        layer["param"] = {
            "name": QuotedString(f"{layer['name']}_w"),
            "lr_mult": builder.choice([None, 0, 2]),
        }
        if builder.random() < 0.4:
            settings = {k: v for k, v in layer.items() if k.endswith("param")}
            other = builder.add_random_input(builder.get_shape(layer["bottom"][0]))
            tops.append(builder.add_layer(layer_type, [other], **settings))
    if layer_type in ("Eltwise", "Convolution", "InnerProduct") and builder.random() < 0.3:
        layer["propagate_down"] = [builder.sample_bool() for _ in layer["bottom"]]
    if layer_type in LINEAR_TYPES and builder.sample_bool():
        candidates = [
            in_place_type
            for in_place_type in IN_PLACE_TYPES
            if len(builder.get_shape(tops[0])) in LAYER_GENERATORS[in_place_type][1]
        ]
        builder.add_layer(builder.choice(candidates), tops[:1], tops[:1])
    elif layer_type != "Split" and len(layer["top"]) == 1 and builder.random() < 0.2:
        layer["loss_weight"] = builder.sample_float(-1, 1)
    return tops


def _merge_branches(builder, blobs):
    """Merge two blobs of equal shape with an Eltwise, if such a pair exists."""
    pairs = [
        (a, b)
        for a in blobs
        for b in blobs
        if a < b and builder.get_shape(a) == builder.get_shape(b)
    ]
    if pairs:
        operation = builder.choice(["SUM", "PROD", "MAX"])
        blobs.append(
            builder.add_layer(
                "Eltwise", builder.choice(pairs), eltwise_param={"operation": operation}
            )
        )
