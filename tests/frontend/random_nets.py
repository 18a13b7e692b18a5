"""Random convolutional nets, as prototxt, for inputs of any size."""

from jcaffe.graph import weights


def format_layer(name, type, bottoms, block="", top=None):
    connections = " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
    return f'layer {{ name: "{name}" type: "{type}" {connections} top: "{top or name}" {block} }}\n'


def format_input(*shape, name="x"):
    dims = " ".join(f"dim: {size}" for size in shape)
    return format_layer(name, "Input", [], f"input_param {{ shape {{ {dims} }} }}")


def format_convolution(name, bottom, settings, outputs=4, type="Convolution"):
    block = f"convolution_param {{ num_output: {outputs} {settings} }}"
    return format_layer(name, type, [bottom], block)


def format_pooling(name, bottom, settings):
    return format_layer(name, "Pooling", [bottom], f"pooling_param {{ {settings} }}")


def format_inner_product(name, bottom, outputs=4):
    block = f"inner_product_param {{ num_output: {outputs} }}"
    return format_layer(name, "InnerProduct", [bottom], block)


def sample_window(rng, pool):
    kernel = rng.integers(2 if pool else 1, 5, 2)
    stride, pad = rng.integers(1, 3, 2), rng.integers(0, kernel if pool else (4, 4))
    pairs = {"kernel": kernel, "stride": stride, "pad": pad}
    return " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in pairs.items())


def list_local_blocks(rng, name, x):
    """Layers in which each output pixel depends on nearby pixels only."""
    return [
        format_convolution(name, x, f"{sample_window(rng, False)} dilation: {rng.integers(1, 3)}"),
        format_pooling(name, x, f"pool: MAX {sample_window(rng, True)}"),
        format_pooling(name, x, f"pool: AVE {sample_window(rng, True)}"),
        format_pooling(name, x, f"pool: AVE round_mode: FLOOR {sample_window(rng, True)}"),
        format_convolution(f"{name}a", x, "kernel_size: 3 pad: 1")
        + format_layer(name, "Eltwise", [x, f"{name}a"]),
        format_pooling(f"{name}a", x, "kernel_size: 3 pad: 1")
        + format_layer(f"{name}b", "Concat", [x, f"{name}a"])
        + format_convolution(name, f"{name}b", "kernel_size: 1"),
        format_layer(name, "PReLU", [x]) + format_layer(f"{name}a", "Sigmoid", [name], top=name),
        format_layer(f"{name}a", "LRN", [x]) + format_layer(name, "Softmax", [f"{name}a"]),
    ]


def list_nonlocal_blocks(name, x):
    """Layers that support padding but not tiling."""
    return [
        format_convolution(f"{name}a", x, "kernel_size: 4 stride: 2", type="Deconvolution")
        + format_layer(name, "Crop", [f"{name}a", x], "crop_param { offset: 1 offset: 2 }"),
        *(
            format_pooling(f"{name}a", x, f"pool: {pool} global_pooling: true")
            + format_inner_product(f"{name}b", f"{name}a")
            + format_layer(name, "Scale", [x, f"{name}b"], "scale_param { axis: 0 }")
            for pool in ("AVE", "MAX")
        ),
    ]


def generate_random_net(rng, local, block_count=4):
    """A random prototxt, whose blobs "s0", "s1", ... each have 4 channels."""
    text = format_input(2, 4, 99, 101) + format_layer("s0", "TanH", ["x"])
    nonlocal_index = -1 if local else rng.integers(block_count)
    for i in range(block_count):
        name, x = f"s{i + 1}", f"s{i}"
        text += rng.choice(
            list_nonlocal_blocks(name, x)
            if i == nonlocal_index
            else list_local_blocks(rng, name, x)
        )
    return text


def generate_random_weights(net, rng):
    """``params`` and ``state`` from NumPy, which compiles nothing."""
    values = {
        ref.owner: rng.uniform(-0.4 if ref.kind == "param" else 0.5, 0.6, ref.shape)
        for ref in net.plan.parameter_refs
    }
    return weights.initialize_missing_weights(net.plan, values, None, "float32")
