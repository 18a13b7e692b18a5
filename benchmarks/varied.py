"""Architectures that differ from the eight in ``prototxt/``. Each builder returns its output."""

from jcaffe.compose import layers as L


def create_input(*shape):
    return L.Input(shape=shape, name="data")


def add_conv(x, channels, kernel, **fields):
    """Add a convolution whose padding preserves the spatial size at stride 1."""
    h, w = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    dilation_rate = fields.get("dilation", 1)
    return L.Convolution(
        x,
        num_output=channels,
        kernel_h=h,
        kernel_w=w,
        pad_h=h // 2 * dilation_rate,
        pad_w=w // 2 * dilation_rate,
        **fields,
    )


def add_relu(x):
    return L.ReLU(x, in_place=True)


def add_batch_norm(x, in_place=True):
    return L.Scale(L.BatchNorm(x, in_place=in_place), bias_term=True, in_place=True)


def add_max_pool(x):
    return L.Pooling(x, kernel_size=2, stride=2)


def add_classifier(x, class_count=100):
    pooled = L.Pooling(x, pool="AVE", global_pooling=True)
    return L.Softmax(L.InnerProduct(pooled, num_output=class_count))


def build_encoder_decoder():
    """An encoder and decoder with skip connections."""
    x, skips = create_input(8, 3, 96, 96), []
    for channels in (24, 48, 96):
        skips.append(add_relu(add_conv(x, channels, 3)))
        x = add_max_pool(skips[-1])
    x = add_relu(add_conv(x, 192, 3))
    for channels in (96, 48, 24):
        x = add_relu(L.Deconvolution(x, num_output=channels, kernel_size=4, stride=2, pad=1))
        x = add_relu(add_conv(L.Concat(x, skips.pop()), channels, 3))
    return L.Softmax(add_conv(x, 5, 1))


def build_dilated_net():
    """A context module for segmentation."""
    x = add_relu(add_conv(create_input(4, 3, 128, 128), 64, 3, stride=2))
    for dilation_rate in (1, 2, 4, 8, 16, 1):
        x = add_relu(add_conv(x, 64, 3, dilation=dilation_rate))
    return L.Softmax(add_conv(x, 21, 1))


def build_wide_kernel_net():
    """Branches of 5x5 kernels and of 1x7 and 7x1 pairs."""
    x = add_max_pool(add_relu(add_conv(create_input(16, 3, 70, 70), 64, 5, stride=2)))
    for _ in range(3):
        square = add_relu(add_conv(add_relu(add_conv(x, 48, 1)), 64, 5))
        factorised = add_relu(
            add_conv(add_relu(add_conv(add_relu(add_conv(x, 96, 1)), 96, (1, 7))), 128, (7, 1))
        )
        x = L.Concat(square, factorised)
    return add_classifier(x)


def build_grouped_net():
    """Residual blocks with 32 groups."""
    x = add_max_pool(
        add_relu(
            add_batch_norm(
                add_conv(create_input(8, 3, 112, 112), 256, 3, stride=2, bias_term=False)
            )
        )
    )
    for _ in range(4):
        y = add_relu(add_batch_norm(add_conv(x, 128, 1, bias_term=False)))
        y = add_relu(add_batch_norm(add_conv(y, 128, 3, group=32, bias_term=False)))
        x = add_relu(L.Eltwise(x, add_batch_norm(add_conv(y, 256, 1, bias_term=False))))
    return add_classifier(x)


def build_dense_net():
    """Densely concatenated blocks."""
    x = add_conv(create_input(32, 3, 32, 32), 24, 3)
    for _ in range(2):
        for _ in range(6):
            x = L.Concat(
                x, add_conv(add_relu(add_batch_norm(x, in_place=False)), 12, 3, bias_term=False)
            )
        x = L.Pooling(
            add_conv(add_relu(add_batch_norm(x, False)), 64, 1), pool="AVE", kernel_size=2, stride=2
        )
    return add_classifier(x)


def build_inverted_residual_net():
    """Blocks of a 1x1 expansion, a depthwise convolution and a linear 1x1 projection."""

    def add_normalized_conv(x, channels, kernel, **fields):
        return add_batch_norm(add_conv(x, channels, kernel, bias_term=False, **fields))

    x, width = add_relu(add_normalized_conv(create_input(8, 3, 128, 128), 16, 3, stride=2)), 16
    for channels, stride in ((24, 2), (24, 1), (40, 2), (40, 1), (80, 2), (80, 1), (80, 1)):
        y = add_relu(add_normalized_conv(x, 6 * width, 1))
        y = add_relu(add_normalized_conv(y, 6 * width, 3, stride=stride, group=6 * width))
        y = add_normalized_conv(y, channels, 1)
        x, width = L.Eltwise(x, y) if stride == 1 else y, channels
    return add_classifier(add_relu(add_normalized_conv(x, 320, 1)))


def build_denoiser():
    """Denoising: many pixels, few channels."""
    x = create_input(2, 3, 384, 512)
    for channels in (8, 16, 16, 8):
        x = add_relu(add_conv(x, channels, 3))
    return add_conv(x, 3, 3)


def build_perceptron():
    """InnerProduct layers only."""
    x = create_input(128, 784)
    for width in (2048, 1024, 1024, 512):
        x = add_relu(L.InnerProduct(x, num_output=width))
    return L.Softmax(L.InnerProduct(x, num_output=10))


def build_lstm_net():
    """Two LSTM layers over 40 steps."""
    x, cont = create_input(40, 32, 128), L.Input(shape=(40, 32), name="cont")
    for _ in range(2):
        x = L.LSTM(x, cont, num_output=256)
    return L.InnerProduct(x, num_output=64, axis=2)


NETS = {
    "deconvolution": build_encoder_decoder,
    "dilation": build_dilated_net,
    "wide_kernels": build_wide_kernel_net,
    "grouped": build_grouped_net,
    "dense": build_dense_net,
    "inverted_residual": build_inverted_residual_net,
    "large_image": build_denoiser,
    "perceptron": build_perceptron,
    "lstm": build_lstm_net,
}
