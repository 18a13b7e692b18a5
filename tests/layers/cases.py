"""The parameters of the registry's tests: at least one case for each built-in layer."""

from docs.generate_layers import get_group_title
from jcaffe import registry
from tests.support.layer_case import Case


class SymbolicSize(int):
    """A size that the layer must also accept as a symbol, as `jax.export` passes it."""


N = SymbolicSize(2)
IMAGES = (N, 4, 3, 5)
LARGER = (N, 4, 5, 6)
SCORES, LABELS = (N, 4, 3), (N, 3)
STEPS, CONT = (4, N, 3), (4, N)


def list_built_in_layers():
    """Every built-in layer except the data layers, without aliases."""
    return [
        layer
        for name in registry.list_types()
        for layer in registry.list_variants(name)
        if layer.type == name and not layer.data and layer.forward.__module__.startswith("jcaffe.")
    ]


def list_caffe_types():
    """Caffe's own types, except those that read or write data."""
    return {
        layer.type
        for layer in list_built_in_layers()
        if get_group_title(layer) in ("Caffe's layers", "Losses")
    }


def make_case(layer_type, block, *bottoms, **options):
    return Case(f'type: "{layer_type}" {block}', *bottoms, **options)


CASES = [
    make_case("AbsVal", "", IMAGES),
    make_case("Accuracy", "accuracy_param { top_k: 2 ignore_label: 1 }", SCORES, LABELS, tops=2),
    make_case("ArgMax", "argmax_param { axis: 1 }", IMAGES),
    make_case("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", IMAGES),
    make_case("BatchNorm", "", IMAGES, train=True),
    make_case("BatchNorm", "batch_norm_param { scale_bias: true }", IMAGES, engine="nvcaffe"),
    make_case("BatchNorm", "", IMAGES, engine="digits"),
    make_case("BatchReindex", "", IMAGES, (5,)),
    make_case("Bias", "bias_param { axis: 2 num_axes: -1 }", IMAGES),
    make_case("BNLL", "", IMAGES),
    make_case("Clip", "clip_param { min: -0.5 max: 0.75 }", IMAGES),
    make_case("Concat", "", IMAGES, (N, 1, 3, 5), (N, 6, 3, 5)),
    make_case("ContrastiveLoss", "contrastive_loss_param { margin: 2 }", (12, 3), (12, 3), (12,)),
    make_case(
        "ContrastiveLoss",
        "contrastive_loss_param { legacy_version: true }",
        (12, 3),
        (12, 3),
        (12,),
    ),
    make_case(
        "Convolution", "convolution_param { num_output: 6 kernel_size: [3, 2] pad: 1 }", IMAGES
    ),
    make_case(
        "Convolution",
        "convolution_param { num_output: 2 kernel_size: 2 stride: 2 dilation: 2 group: 2 }",
        (N, 4, 3, 5, 4),
    ),
    make_case("Crop", "crop_param { axis: 1 offset: [1, 0, 2] }", LARGER, (N, 2, 4, 3)),
    make_case(
        "Deconvolution",
        "convolution_param { num_output: 6 kernel_size: [4, 3] stride: 2 pad: 1 group: 2 }",
        IMAGES,
    ),
    make_case("Dropout", "dropout_param { dropout_ratio: 0.3 }", IMAGES, train=True),
    make_case("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }", IMAGES),
    make_case("Eltwise", "eltwise_param { coeff: [2, -1, 0.5] }", IMAGES, IMAGES, IMAGES),
    make_case("Eltwise", "eltwise_param { operation: PROD }", IMAGES, IMAGES, IMAGES),
    make_case("Eltwise", "eltwise_param { operation: MAX }", IMAGES, IMAGES, IMAGES),
    make_case("ELU", "elu_param { alpha: 0.7 }", IMAGES),
    make_case("Embed", "embed_param { num_output: 5 input_dim: 4 }", LABELS),
    make_case("EuclideanLoss", "", IMAGES, (N, 60)),
    make_case("Exp", "exp_param { base: 2 scale: 0.5 shift: -1 }", IMAGES),
    make_case("Filter", "", (6, 3), (6,), (6, 1), tops=2),
    make_case("Flatten", "flatten_param { end_axis: -2 }", IMAGES),
    make_case("GELU", "", IMAGES),
    make_case("GELU", "gelu_param { approximate: true }", SCORES),
    make_case("GroupNorm", "group_norm_param { num_groups: 2 }", IMAGES),
    make_case("HingeLoss", "", (N, 7), (N,)),
    make_case("HingeLoss", "hinge_loss_param { norm: L2 }", SCORES, (N,)),
    make_case("Im2col", "convolution_param { kernel_size: 2 pad: 1 stride: [1, 2] }", IMAGES),
    make_case(
        "Im2col", "convolution_param { kernel_size: [3, 2] pad: [2, 0] dilation: 2 }", IMAGES
    ),
    make_case("InfogainLoss", "loss_param { ignore_label: 1 }", SCORES, LABELS, (4, 4), tops=2),
    make_case("InnerProduct", "inner_product_param { num_output: 6 }", IMAGES),
    make_case(
        "InnerProduct", "inner_product_param { num_output: 6 axis: 2 transpose: true }", IMAGES
    ),
    make_case("LayerNorm", "", SCORES),
    make_case("LayerNorm", "", SCORES, engine="per_item"),
    make_case("Log", "log_param { base: 10 scale: -2 shift: 1 }", IMAGES),
    make_case("LRN", "lrn_param { local_size: 3 k: 2 }", IMAGES),
    make_case("LRN", "lrn_param { local_size: 3 beta: 0.6 norm_region: WITHIN_CHANNEL }", IMAGES),
    make_case("LSTM", "recurrent_param { num_output: 5 }", STEPS, CONT),
    make_case(
        "LSTM",
        "recurrent_param { num_output: 5 expose_hidden: true }",
        *(STEPS, CONT, (N, 2, 3), (1, N, 5), (1, N, 5)),
        tops=3,
    ),
    make_case("LSTMUnit", "", (1, N, 3), (1, N, 12), (1, N)),
    make_case("MatMul", "matmul_param { transpose_a: true }", SCORES, (1, 4, 5)),
    make_case(
        "MultiHeadAttention",
        "multi_head_attention_param { num_heads: 2 causal: true }",
        *((N, 3, 4), (N, 5, 6), (N, 5)),
    ),
    make_case("MultinomialLogisticLoss", "", (N, 5), (N,)),
    make_case("MVN", "mvn_param { eps: 0.1 }", IMAGES),
    make_case("MVN", "mvn_param { across_channels: true normalize_variance: false }", SCORES),
    make_case("MyMaxout", "my_maxout_param { num_output: 2 }", IMAGES, IMAGES),
    make_case("Parameter", "parameter_param { shape { dim: [3, 2] } }"),
    make_case("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", LARGER, tops=2),
    make_case("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", LARGER),
    make_case("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", IMAGES, train=True),
    make_case("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", IMAGES),
    make_case("Power", "power_param { power: 3 scale: 0.5 shift: 1 }", IMAGES),
    make_case("Power", "power_param { power: -0.7 scale: -2 }", IMAGES),
    make_case("PReLU", "", IMAGES),
    make_case("PReLU", "prelu_param { channel_shared: true }", SCORES),
    make_case(
        "PriorBox",
        "prior_box_param { min_size: 32 }",
        (1, 2, 3, 5),
        (1, 3, 9, 8),
        engine="opencv",
    ),
    make_case(
        "PriorBox",
        "prior_box_param { min_size: 32 }",
        (1, 2, 3, 5),
        (1, 3, 9, 8),
        engine="faceboxes",
    ),
    make_case("Reduction", "reduction_param { operation: ASUM axis: -2 coeff: 2 }", IMAGES),
    make_case("Reduction", "reduction_param { operation: SUMSQ axis: 1 }", SCORES),
    make_case("Reduction", "reduction_param { operation: MEAN }", SCORES),
    make_case("ReLU", "", IMAGES),
    make_case("ReLU", "relu_param { negative_slope: -0.2 }", IMAGES),
    make_case("Reshape", "reshape_param { shape { dim: [0, -1, 2] } }", IMAGES),
    make_case("RMSNorm", "rms_norm_param { axis: 1 num_axes: 1 }", IMAGES),
    make_case("RNN", "recurrent_param { num_output: 5 }", STEPS, CONT, (N, 6)),
    make_case(
        "RNN",
        "recurrent_param { num_output: 5 expose_hidden: true }",
        STEPS,
        CONT,
        (1, N, 5),
        tops=2,
    ),
    make_case("Scale", "scale_param { bias_term: true }", IMAGES),
    make_case("Scale", "scale_param { axis: 0 }", IMAGES, (N, 4)),
    make_case("Sigmoid", "", IMAGES),
    make_case(
        "SigmoidCrossEntropyLoss", "loss_param { ignore_label: 1 normalize: true }", SCORES, SCORES
    ),
    make_case("Silence", "", IMAGES, LABELS),
    make_case("Slice", "slice_param { slice_point: [1, 3] }", IMAGES, tops=3),
    make_case("Softmax", "", IMAGES),
    make_case("SoftmaxWithLoss", "loss_param { ignore_label: 1 }", SCORES, LABELS, tops=2),
    make_case("Split", "", IMAGES, tops=3),
    make_case("SPP", "spp_param { pyramid_height: 2 }", LARGER),
    make_case("Swish", "swish_param { beta: 1.5 }", IMAGES),
    make_case("TanH", "", IMAGES),
    make_case("Threshold", "threshold_param { threshold: 0.25 }", IMAGES),
    make_case("Tile", "tile_param { axis: 2 tiles: 3 }", IMAGES),
]
