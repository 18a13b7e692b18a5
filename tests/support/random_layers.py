"""For each layer type of Caffe 1.0, a function that adds it to a net with random settings.

Each takes the `NetBuilder`, the layer type and a bottom with one of the registered ranks. The
settings are valid, and avoid cases where Caffe's gradient is not the derivative.
"""

import math

import numpy as np

LAYER_GENERATORS = {}
ALL_RANKS, BATCHED_RANKS, RANKS_2_TO_4 = (1, 2, 3, 4, 5), (2, 3, 4, 5), (2, 3, 4)


def register_generator(*layer_types, ranks=ALL_RANKS):
    def register(function):
        LAYER_GENERATORS.update(dict.fromkeys(layer_types, (function, ranks)))
        return function

    return register


def choose_engine(builder):
    return builder.choice([None, "DEFAULT", "CAFFE"])


def add_trainable_bias(builder, x):
    """Add a Bias after ``x``, to enable gradients for layers where force_backward aborts."""
    builder.force_backward = False
    return builder.add_layer("Bias", [x], bias_param={"axis": 0, "num_axes": 0})


def disable_gradient(builder):
    builder.force_backward = False
    builder.loss_excluded_blobs.update(builder.layers[-1]["top"])


@register_generator("AbsVal", "BNLL", "Sigmoid", "TanH")
def add_activation(builder, layer_type, x):
    builder.add_layer(layer_type, [x])


@register_generator("ReLU")
def add_relu(builder, layer_type, x):
    builder.add_layer(
        layer_type,
        [x],
        relu_param={
            "negative_slope": builder.sample_optional(builder.sample_float(-1, 1)),
            "engine": choose_engine(builder),
        },
    )


@register_generator("ELU")
def add_elu(builder, layer_type, x):
    builder.add_layer(
        layer_type, [x], elu_param={"alpha": builder.sample_optional(builder.sample_float(0, 2))}
    )


@register_generator("PReLU", ranks=RANKS_2_TO_4)
def add_prelu(builder, layer_type, x):
    builder.add_layer(
        layer_type,
        [x],
        prelu_param={"channel_shared": builder.sample_optional(builder.sample_bool())},
    )


@register_generator("Threshold")
def add_threshold(builder, layer_type, x):
    builder.add_layer(
        layer_type,
        [x],
        threshold_param={"threshold": builder.sample_optional(builder.sample_float(-1, 1))},
    )
    disable_gradient(builder)


@register_generator("Dropout")
def add_dropout(builder, layer_type, x):
    ratio = builder.choice(
        [0, builder.sample_float(0, 0.9)]
    )  # Random masks differ between implementations.
    builder.add_layer(
        layer_type, [x], dropout_param={"dropout_ratio": ratio}, phase="TEST" if ratio else None
    )


@register_generator("Power", "Exp", "Log")
def add_power_exp_or_log(builder, layer_type, x):
    settings = {
        "scale": builder.sample_optional(builder.sample_float(-1, 1)),
        "shift": builder.sample_optional(builder.sample_float(-1, 1)),
    }
    if layer_type == "Power":
        settings["power"] = builder.choice([None, 0, 1, 2, 3, -1, 0.5, builder.sample_float(-2, 2)])
    else:
        settings["base"] = builder.choice([None, -1, 2, builder.sample_float(0.2, 0.8)])
    if layer_type == "Log" or settings.get("power") not in (None, 0, 1, 2):
        settings |= {
            "scale": builder.sample_optional(builder.sample_float(0.5, 2)),
            "shift": builder.sample_float(0.1, 2),
        }
        x = builder.add_layer("AbsVal", [x])
    builder.add_layer(layer_type, [x], **{f"{layer_type.lower()}_param": settings})


def choose_per_axis_form(builder, name, values, *, repeated=True):
    """Return a per-axis setting in a randomly chosen prototxt form that can represent it."""
    forms = [{name: values}] * repeated + [{name: values[0]}] * (len(set(values)) == 1)
    if len(values) == 2:
        forms += [
            {f"{name.removesuffix('_size')}_{a}": v for a, v in zip("hw", values, strict=True)}
        ]
    return builder.choice(forms)


def sample_sizes(builder, rank, low, high):
    return (
        [builder.randint(low, high) for _ in range(rank)]
        if builder.sample_bool()
        else [builder.randint(low, high)] * rank
    )


@register_generator("Convolution", "Deconvolution", "Im2col", ranks=(3, 4, 4, 4, 5))
def add_convolution(builder, layer_type, x):
    shape = builder.get_shape(x)
    axis = builder.choice([1, 1, builder.randrange(len(shape) - 1)])
    size = np.array(shape[axis + 1 :])
    while True:
        kernel, stride, pad, dilation = (
            sample_sizes(builder, len(size), *limits) for limits in ((1, 3), (1, 3), (0, 2), (1, 2))
        )
        extent = np.multiply(dilation, np.subtract(kernel, 1)) + 1
        max_position = size + np.multiply(2, pad) - extent
        if layer_type == "Deconvolution":
            max_position = np.multiply(stride, size - 1) + extent - np.multiply(2, pad) - 1
        if max_position.min() >= 0:
            break
    group = builder.choice([g for g in range(1, 8) if shape[axis] % g == 0])
    settings = choose_per_axis_form(builder, "kernel_size", kernel) | choose_per_axis_form(
        builder, "stride", stride
    )
    settings |= choose_per_axis_form(builder, "pad", pad) | {"dilation": dilation}
    settings |= {
        "axis": builder.sample_axis_field(axis, len(shape)),
        "force_nd_im2col": builder.sample_optional(builder.sample_bool()),
    }
    bottoms = [x]
    if layer_type != "Im2col":
        settings |= {
            "num_output": group * builder.randint(1, 3),
            "group": group,
            "engine": choose_engine(builder),
        }
        settings["bias_term"] = builder.sample_optional(builder.sample_bool())
        bottoms += [builder.add_random_input(shape)] if builder.random() < 0.2 else []
    builder.add_layer(layer_type, bottoms, len(bottoms), convolution_param=settings)


def has_empty_window(size, kernel, stride, pad):
    """Return whether some window lies outside the image, or there is no window."""
    for n, k, s, p in zip(size, kernel, stride, pad, strict=True):
        last = math.ceil((n + 2 * p - k) / s)
        last -= any(pad) and last * s >= n + p
        if p >= k or n + 2 * p < k or last * s >= n + p:
            return True
    return False


@register_generator("Pooling", ranks=(4,))
def add_pooling(builder, layer_type, x):
    settings = {
        "pool": builder.choice([None, "MAX", "AVE", "AVE"]),
        "engine": choose_engine(builder),
    }
    if builder.random() < 0.15:
        settings["global_pooling"] = True
    else:
        window = None
        while not window or has_empty_window(builder.get_shape(x)[2:], *window):
            window = (
                sample_sizes(builder, 2, 1, 4),
                sample_sizes(builder, 2, 1, 3),
                sample_sizes(builder, 2, 0, 2),
            )
        for name, values in zip(("kernel_size", "stride", "pad"), window, strict=True):
            settings |= choose_per_axis_form(builder, name, values, repeated=False)
    builder.add_layer(
        layer_type,
        [x],
        1 + (settings["pool"] != "AVE" and builder.sample_bool()),
        pooling_param=settings,
    )
    builder.loss_excluded_blobs.update(builder.layers[-1]["top"][1:])


@register_generator("SPP", ranks=(4,))
def add_spp(builder, layer_type, x):
    size, height = builder.get_shape(x)[2:], 1
    for bins in (2, 4):
        kernel = [math.ceil(n / bins) for n in size]
        pad = [(k * bins - n + 1) // 2 for k, n in zip(kernel, size, strict=True)]
        if has_empty_window(size, kernel, kernel, pad) or builder.random() < 0.2:
            break
        height += 1
    builder.add_layer(
        layer_type,
        [x],
        spp_param={"pyramid_height": height, "pool": builder.choice([None, "MAX", "AVE"])},
    )


@register_generator("LRN", ranks=(4,))
def add_lrn(builder, layer_type, x):
    region = builder.choice([None, "ACROSS_CHANNELS", "WITHIN_CHANNEL"])
    settings = {"local_size": builder.choice([None, 1, 3, 5]), "norm_region": region}
    settings |= {
        "alpha": builder.sample_optional(builder.sample_float(0.1, 2)),
        "beta": builder.sample_optional(builder.sample_float(0.3, 1.5)),
    }
    settings["k"] = (
        None
        if region == "WITHIN_CHANNEL"
        else builder.sample_optional(builder.sample_float(0.5, 2))
    )
    builder.add_layer(layer_type, [x], lrn_param=settings)


@register_generator("BatchNorm", ranks=BATCHED_RANKS)
def add_batch_norm(builder, layer_type, x):
    shape = builder.get_shape(x)
    settings = {
        "use_global_stats": builder.sample_optional(builder.sample_bool()),
        "eps": builder.sample_optional(builder.sample_float(0.01, 0.5)),
    }
    if math.prod(shape) < 4 * shape[1]:  # Otherwise rounding error dominates the gradient.
        settings["eps"] = builder.sample_float(0.1, 0.5)
    settings["moving_average_fraction"] = builder.sample_optional(builder.sample_float(0.5, 1))
    builder.add_layer(layer_type, [x], batch_norm_param=settings)


@register_generator("MVN", ranks=RANKS_2_TO_4)
def add_mvn(builder, layer_type, x):
    settings = {
        "normalize_variance": builder.sample_optional(builder.sample_bool()),
        "across_channels": builder.sample_optional(builder.sample_bool()),
    }
    count = math.prod(builder.get_shape(x)[1 if settings["across_channels"] else 2 :])
    large_eps = count < 3 or builder.random() < 0.2
    builder.add_layer(
        layer_type,
        [x],
        mvn_param=settings | {"eps": builder.sample_float(0.01, 0.5) if large_eps else None},
    )
    if large_eps and settings["normalize_variance"] is not False:
        disable_gradient(builder)  # Caffe's backward treats eps as 0.


@register_generator("Softmax")
def add_softmax(builder, layer_type, x):
    ndim = len(builder.get_shape(x))
    axis = builder.sample_axis_field(builder.randrange(ndim), ndim)
    builder.add_layer(
        layer_type, [x], softmax_param={"axis": axis, "engine": choose_engine(builder)}
    )


@register_generator("InnerProduct")
def add_inner_product(builder, layer_type, x):
    ndim = len(builder.get_shape(x))
    settings = {
        "num_output": builder.randint(1, 6),
        "axis": builder.sample_axis_field(builder.randrange(ndim), ndim),
    }
    settings |= {
        "bias_term": builder.sample_optional(builder.sample_bool()),
        "transpose": builder.sample_optional(builder.sample_bool()),
    }
    builder.add_layer(layer_type, [x], inner_product_param=settings)


@register_generator("Embed", ranks=(1, 2, 3))
def add_embed(builder, layer_type, x):
    settings = {"num_output": builder.randint(1, 5), "input_dim": builder.randint(1, 6)}
    builder.force_backward, builder.inputs[x][...] = (
        False,
        builder.rng.randint(0, settings["input_dim"], builder.get_shape(x)),
    )
    builder.add_layer(
        layer_type,
        [x],
        embed_param=settings | {"bias_term": builder.sample_optional(builder.sample_bool())},
    )


@register_generator("Scale", "Bias")
def add_scale(builder, layer_type, x):
    shape = builder.get_shape(x)
    axis = builder.randrange(len(shape))
    count = builder.randint(0, len(shape) - axis)
    settings, bottoms = {"axis": builder.sample_axis_field(axis, len(shape))}, [x]
    if builder.random() < 0.4:
        bottoms.append(builder.add_random_input(shape[axis : axis + count]))
    else:
        settings["num_axes"] = -1 if axis + count == len(shape) and builder.sample_bool() else count
    if layer_type == "Scale":
        settings["bias_term"] = builder.sample_optional(builder.sample_bool())
    builder.add_layer(layer_type, bottoms, **{f"{layer_type.lower()}_param": settings})


@register_generator("Parameter")
def add_parameter(builder, layer_type, x):
    top = builder.add_layer(
        layer_type, [], parameter_param={"shape": {"dim": list(builder.get_shape(x))}}
    )
    builder.add_layer("Eltwise", [x, top])


@register_generator("Split")
def add_split(builder, layer_type, x):
    builder.add_layer(layer_type, [x], builder.randint(1, 3))


@register_generator("Silence")
def add_silence(builder, layer_type, x):
    builder.add_layer(
        layer_type,
        [
            x,
            *(
                builder.add_random_input(builder.sample_shape(2))
                for _ in range(builder.randint(0, 1))
            ),
        ],
        0,
    )
    builder.add_layer("TanH", [x])


@register_generator("Flatten")
def add_flatten(builder, layer_type, x):
    ndim = len(builder.get_shape(x))
    first, last = sorted(builder.randrange(ndim) for _ in range(2))
    settings = {
        "axis": builder.sample_axis_field(first, ndim),
        "end_axis": builder.sample_axis_field(last, ndim, ndim - 1),
    }
    builder.add_layer(layer_type, [x], flatten_param=settings)


@register_generator("Reshape")
def add_reshape(builder, layer_type, x):
    shape = builder.get_shape(x)
    start, stop = sorted(builder.randint(0, len(shape)) for _ in range(2))
    dims = builder.sample(shape[start:stop], stop - start)
    if len(dims) > 1 and builder.sample_bool():
        dims[-2:] = [dims[-2] * dims[-1]]
    if not dims or builder.sample_bool():
        dims.insert(builder.randint(0, len(dims)), 1)
    dims = [
        0 if (n,) == shape[start + i :][:1] and builder.sample_bool() else n
        for i, n in enumerate(dims)
    ]
    if builder.sample_bool():
        dims[builder.randrange(len(dims))] = -1
    settings = {
        "shape": {"dim": dims},
        "axis": builder.sample_axis_field(start, len(shape) + 1, default=0),
    }
    settings["num_axes"] = builder.choice([None, -1]) if stop == len(shape) else stop - start
    builder.add_layer(layer_type, [x], reshape_param=settings)


def choose_axis_form(builder, old_name, axis, ndim):
    return (
        {old_name: axis}
        if builder.random() < 0.2
        else {"axis": builder.sample_axis_field(axis, ndim)}
    )


@register_generator("Concat")
def add_concat(builder, layer_type, x):
    shape = builder.get_shape(x)
    axis = builder.randrange(len(shape))
    others = [
        (*shape[:axis], builder.randint(1, 3), *shape[axis + 1 :])
        for _ in range(builder.randint(0, 2))
    ]
    settings = choose_axis_form(builder, "concat_dim", axis, len(shape))
    builder.add_layer(
        layer_type,
        builder.sample([x, *map(builder.add_random_input, others)], len(others) + 1),
        concat_param=settings,
    )


@register_generator("Slice")
def add_slice(builder, layer_type, x):
    shape = builder.get_shape(x)
    axis = builder.randrange(len(shape))
    size, settings = shape[axis], choose_axis_form(builder, "slice_dim", axis, len(shape))
    tops = builder.choice([n for n in range(1, 5) if size % n == 0])
    if size > 1 and builder.sample_bool():
        tops = builder.randint(2, min(size, 3))
        settings["slice_point"] = sorted(builder.sample(range(1, size), tops - 1))
    builder.add_layer(layer_type, [x], tops, slice_param=settings)


@register_generator("Tile")
def add_tile(builder, layer_type, x):
    ndim = len(builder.get_shape(x))
    settings = {
        "axis": builder.sample_axis_field(builder.randrange(ndim), ndim),
        "tiles": builder.randint(1, 3),
    }
    builder.add_layer(layer_type, [x], tile_param=settings)


@register_generator("Crop", ranks=BATCHED_RANKS)
def add_crop(builder, layer_type, x):
    shape = builder.get_shape(x)
    axis, crop_shape = builder.randrange(len(shape)), [builder.randint(1, n) for n in shape]
    max_offsets = np.subtract(shape, crop_shape)[axis:].tolist()
    offset = builder.choice(
        [None, builder.randint(0, min(max_offsets)), [builder.randint(0, n) for n in max_offsets]]
    )
    settings = {"axis": builder.sample_axis_field(axis, len(shape), default=2), "offset": offset}
    builder.add_layer(layer_type, [x, builder.add_random_input(crop_shape)], crop_param=settings)


@register_generator("BatchReindex")
def add_batch_reindex(builder, layer_type, x):
    builder.add_layer(
        layer_type,
        [
            add_trainable_bias(builder, x),
            builder.add_input(
                builder.rng.randint(0, builder.get_shape(x)[0], builder.randint(1, 8))
            ),
        ],
    )


@register_generator("Filter")
def add_filter(builder, layer_type, x):
    n = builder.get_shape(x)[0]
    keep = builder.sample_normal(n) * (builder.rng.rand(n) < 0.5)
    keep[builder.randrange(n)] = 1
    bottoms = [add_trainable_bias(builder, x)] + (
        [add_trainable_bias(builder, builder.add_random_input((n, 3)))]
        if builder.sample_bool()
        else []
    )
    builder.add_layer(
        layer_type,
        [*bottoms, builder.add_input(keep.reshape(n, *[1] * builder.randint(0, 2)))],
        len(bottoms),
    )
    for top in builder.layers[-1][
        "top"
    ]:  # The row count depends on the data, so no input can match it.
        builder.add_layer("Reduction", [top], reduction_param={"operation": "SUMSQ"})


@register_generator("Eltwise")
def add_eltwise(builder, layer_type, x):
    bottoms = [
        x,
        *(builder.add_random_input(builder.get_shape(x)) for _ in range(builder.randint(1, 3))),
    ]
    settings = {"operation": builder.choice([None, "SUM", "PROD", "MAX"])}
    if settings["operation"] in (None, "SUM"):
        settings["coeff"] = builder.sample_optional([builder.sample_float(-2, 2) for _ in bottoms])
    builder.add_layer(
        layer_type,
        bottoms,
        eltwise_param=settings | {"stable_prod_grad": builder.sample_optional(True)},
    )


@register_generator("Reduction")
def add_reduction(builder, layer_type, x):
    ndim = len(builder.get_shape(x))
    settings = {"operation": builder.choice([None, "SUM", "ASUM", "SUMSQ", "MEAN"])}
    settings |= {
        "axis": builder.sample_axis_field(builder.randrange(ndim), ndim, 0),
        "coeff": builder.sample_optional(builder.sample_float(-2, 2)),
    }
    builder.add_layer(layer_type, [x], reduction_param=settings)


@register_generator("ArgMax", ranks=BATCHED_RANKS)
def add_argmax(builder, layer_type, x):
    shape, axis = (
        builder.get_shape(x),
        builder.sample_optional(builder.randrange(len(builder.get_shape(x)))),
    )
    size = math.prod(shape[1:]) if axis is None else shape[axis]
    settings = {
        "top_k": builder.sample_optional(builder.randint(1, min(size, 4))),
        "out_max_val": builder.sample_optional(builder.sample_bool()),
    }
    settings["axis"] = axis if axis is None else builder.sample_axis(axis, len(shape))
    builder.inputs[x][...] = np.round(2 * builder.inputs[x]) / 2  # Ties, and zeros of both signs.
    builder.add_layer(layer_type, [x], argmax_param=settings)
    disable_gradient(builder)


def add_class_labels(builder, x):
    """Return a class axis, a label input in a randomly chosen valid shape, and ignore_label."""
    shape = builder.get_shape(x)
    axis = builder.randrange(1, len(shape))
    labels = builder.rng.randint(0, shape[axis], shape[:axis] + shape[axis + 1 :]) + builder.choice(
        [0, 0.5]
    )
    ignore_label = builder.choice([None, -1, 255, builder.randrange(shape[axis])])
    if ignore_label is not None:
        labels[builder.rng.rand(*labels.shape) < 0.3] = ignore_label
        labels.flat[0] = (ignore_label + 1) % shape[axis]
    forms = [labels, np.expand_dims(labels, axis), labels.reshape(shape[0], -1)]
    return (
        builder.sample_axis_field(axis, len(shape)),
        builder.add_input(builder.choice(forms)),
        ignore_label,
    )


def sample_loss_settings(builder, ignore_label, *, legacy=True):
    normalization = builder.choice([None, None, "FULL", "VALID", "BATCH_SIZE", "NONE"])
    settings = {"ignore_label": ignore_label, "normalization": normalization}
    settings["normalize"] = builder.sample_optional(builder.sample_bool()) if legacy else None
    return {
        "loss_param": settings,
        "loss_weight": builder.sample_optional(builder.sample_float(0.1, 3)),
    }


@register_generator("SoftmaxWithLoss", ranks=BATCHED_RANKS)
def add_softmax_loss(builder, layer_type, x):
    axis, labels, ignore_label = add_class_labels(builder, x)
    builder.add_layer(
        layer_type,
        [x, labels],
        softmax_param={"axis": axis},
        **sample_loss_settings(builder, ignore_label),
    )


@register_generator("InfogainLoss", ranks=BATCHED_RANKS)
def add_infogain_loss(builder, layer_type, x):
    axis, labels, ignore_label = add_class_labels(builder, x)
    classes = builder.get_shape(x)[1 if axis is None else axis]
    bottoms = [
        add_trainable_bias(builder, x),
        labels,
        builder.add_input(builder.rng.rand(1, 1, classes, classes)),
    ]
    settings = sample_loss_settings(builder, ignore_label, legacy=False)
    builder.add_layer(layer_type, bottoms, infogain_loss_param={"axis": axis}, **settings)


@register_generator("Accuracy", ranks=BATCHED_RANKS)
def add_accuracy(builder, layer_type, x):
    axis, labels, ignore_label = add_class_labels(builder, x)
    top_k = builder.sample_optional(
        builder.randint(1, builder.get_shape(x)[1 if axis is None else axis])
    )
    settings = {"axis": axis, "top_k": top_k, "ignore_label": ignore_label}
    builder.add_layer(layer_type, [x, labels], builder.randint(1, 2), accuracy_param=settings)
    disable_gradient(builder)


@register_generator("SigmoidCrossEntropyLoss")
def add_sigmoid_loss(builder, layer_type, x):
    shape, ignore_label = builder.get_shape(x), builder.choice([None, -1, 0])
    targets = np.clip(builder.sample_normal(shape) + 0.5, 0, 1)
    targets[builder.rng.rand(*shape) < 0.3] = ignore_label or 0
    targets = builder.choice([targets, targets.reshape(shape[0], -1)])
    builder.add_layer(
        layer_type, [x, builder.add_input(targets)], **sample_loss_settings(builder, ignore_label)
    )


@register_generator("EuclideanLoss", ranks=(1, *RANKS_2_TO_4))
def add_euclidean_loss(builder, layer_type, x):
    shape = builder.get_shape(x)
    other = builder.add_random_input(builder.choice([shape, (shape[0], math.prod(shape[1:]))]))
    builder.add_layer(
        layer_type, [x, other], loss_weight=builder.sample_optional(builder.sample_float(0.1, 3))
    )


@register_generator("HingeLoss", "MultinomialLogisticLoss", ranks=RANKS_2_TO_4)
def add_hinge_or_multinomial_loss(builder, layer_type, x):
    n, *rest = builder.get_shape(x)
    labels = builder.add_input(
        builder.rng.randint(0, math.prod(rest), builder.choice([(n,), (n, 1, 1, 1)]))
    )
    if layer_type == "HingeLoss":
        builder.add_layer(
            layer_type, [x, labels], hinge_loss_param={"norm": builder.choice([None, "L1", "L2"])}
        )
    else:
        builder.add_layer(layer_type, [builder.add_layer("Softmax", [x]), labels])


@register_generator("ContrastiveLoss", ranks=(2,))
def add_contrastive_loss(builder, layer_type, x):
    # Caffe adds 1e-4 to the distance that it divides by, so the pairs are kept far apart.
    (n, c), legacy = builder.get_shape(x), builder.sample_optional(builder.sample_bool())
    step = builder.sample_normal((n, c))
    step *= builder.rng.uniform(4, 12, (n, 1)) / np.linalg.norm(step, axis=1, keepdims=True)
    similar = builder.add_input(
        builder.rng.choice([0, 0, 0.5, 1, 2], builder.choice([(n,), (n, 1)]))
    )
    settings = {
        "margin": builder.sample_optional(builder.sample_float(6, 10) * (8 if legacy else 1)),
        "legacy_version": legacy,
    }
    builder.add_layer(
        layer_type,
        [x, builder.add_input(builder.inputs[x] + step), similar],
        contrastive_loss_param=settings,
    )


@register_generator("RNN", "LSTM", ranks=(3, 4))
def add_recurrent(builder, layer_type, x):
    (steps, n, *_), size, expose_hidden = (
        builder.get_shape(x),
        builder.randint(1, 4),
        builder.sample_bool(),
    )
    bottoms = [x, builder.add_input(builder.rng.rand(steps, n) < 0.7)]
    bottoms += (
        [builder.add_random_input((n, *builder.sample_shape(builder.randint(1, 2))))]
        if builder.sample_bool()
        else []
    )
    states = [
        builder.add_random_input((1, n, size))
        for _ in range(expose_hidden * (1 + (layer_type == "LSTM")))
    ]
    settings = {"num_output": size, "expose_hidden": expose_hidden or None}
    builder.add_layer(layer_type, bottoms + states, 1 + len(states), recurrent_param=settings)
    builder.skipped_gradients += states
    builder.loss_excluded_blobs.update(builder.layers[-1]["top"][1:])


@register_generator("LSTMUnit", ranks=(2,))
def add_lstm_unit(builder, layer_type, x):
    n, size = builder.get_shape(x)
    c = builder.add_layer("Reshape", [x], reshape_param={"shape": {"dim": 1}, "num_axes": 0})
    builder.add_layer(
        layer_type,
        [
            c,
            builder.add_random_input((1, n, 4 * size)),
            builder.add_input(builder.rng.rand(1, n) < 0.7),
        ],
        2,
    )
