"""The messages and fields of Caffe's first two formats, V0 and V1."""

from typing import Annotated, Literal

from jcaffe.schema.declare import Enum, UInt, field, message
from jcaffe.schema.messages import BlobShape, DimCheckMode, FillerParameter, NetStateRule
from jcaffe.schema.stored import BlobProto

# fmt: off
LayerType = Annotated[Literal[
    "NONE", "ACCURACY", "BNLL", "CONCAT", "CONVOLUTION", "DATA", "DROPOUT", "EUCLIDEAN_LOSS",
    "FLATTEN", "HDF5_DATA", "HDF5_OUTPUT", "IM2COL", "IMAGE_DATA", "INFOGAIN_LOSS",
    "INNER_PRODUCT", "LRN", "MULTINOMIAL_LOGISTIC_LOSS", "POOLING", "RELU", "SIGMOID", "SOFTMAX",
    "SOFTMAX_LOSS", "SPLIT", "TANH", "WINDOW_DATA", "ELTWISE", "POWER",
    "SIGMOID_CROSS_ENTROPY_LOSS", "HINGE_LOSS", "MEMORY_DATA", "ARGMAX", "THRESHOLD", "DUMMY_DATA",
    "SLICE", "MVN", "ABSVAL", "SILENCE", "CONTRASTIVE_LOSS", "EXP", "DECONVOLUTION",
], Enum("LayerType")]

V1_BLOCK_NUMBERS = {
    "concat_param": 9, "convolution_param": 10, "data_param": 11, "dropout_param": 12,
    "hdf5_data_param": 13, "hdf5_output_param": 14, "image_data_param": 15,
    "infogain_loss_param": 16, "inner_product_param": 17, "lrn_param": 18, "pooling_param": 19,
    "window_data_param": 20, "power_param": 21, "memory_data_param": 22, "argmax_param": 23,
    "eltwise_param": 24, "threshold_param": 25, "dummy_data_param": 26, "accuracy_param": 27,
    "hinge_loss_param": 29, "relu_param": 30, "slice_param": 31, "mvn_param": 34,
    "transform_param": 36, "tanh_param": 37, "sigmoid_param": 38, "softmax_param": 39,
    "contrastive_loss_param": 40, "exp_param": 41, "loss_param": 42,
}
# fmt: on
V0_BLOCK_NUMBERS = {"hdf5_output_param": 1001}


@message
class V0LayerParameter:
    """A V0 layer, with the settings of every type in one flat message."""

    name: str = field("", number=1)
    type: str = field("", number=2)
    num_output: UInt = field(0, number=3)
    biasterm: bool = field(True, number=4)
    weight_filler: FillerParameter | None = field(None, number=5)
    bias_filler: FillerParameter | None = field(None, number=6)
    pad: UInt = field(0, number=7)
    kernelsize: UInt = field(0, number=8)
    group: UInt = field(1, number=9)
    stride: UInt = field(1, number=10)
    pool: Annotated[Literal["MAX", "AVE", "STOCHASTIC"], Enum("PoolMethod")] = field(
        "MAX", number=11
    )
    dropout_ratio: float = field(0.5, number=12)
    local_size: UInt = field(5, number=13)
    alpha: float = field(1.0, number=14)
    beta: float = field(0.75, number=15)
    k: float = field(1.0, number=22)
    source: str = field("", number=16)
    scale: float = field(1.0, number=17)
    meanfile: str = field("", number=18)
    batchsize: UInt = field(0, number=19)
    cropsize: UInt = field(0, number=20)
    mirror: bool = field(False, number=21)
    blobs: tuple[BlobProto, ...] = field((), number=50)
    blobs_lr: tuple[float, ...] = field((), number=51)
    weight_decay: tuple[float, ...] = field((), number=52)
    rand_skip: UInt = field(0, number=53)
    det_fg_threshold: float = field(0.5, number=54)
    det_bg_threshold: float = field(0.5, number=55)
    det_fg_fraction: float = field(0.25, number=56)
    det_context_pad: UInt = field(0, number=58)
    det_crop_mode: str = field("warp", number=59)
    new_num: int = field(0, number=60)
    new_channels: int = field(0, number=61)
    new_height: int = field(0, number=62)
    new_width: int = field(0, number=63)
    shuffle_images: bool = field(False, number=64)
    concat_dim: UInt = field(1, number=65)


@message
class V1LayerParameter:
    """A V1 layer, written ``layers { type: CONVOLUTION }``. It may wrap a V0 layer."""

    bottom: tuple[str, ...] = field((), number=2)
    top: tuple[str, ...] = field((), number=3)
    name: str = field("", number=4)
    include: tuple[NetStateRule, ...] = field((), number=32)
    exclude: tuple[NetStateRule, ...] = field((), number=33)
    type: LayerType = field("NONE", number=5)
    blobs: tuple[BlobProto, ...] = field((), number=6)
    param: tuple[str, ...] = field((), number=1001)
    blob_share_mode: tuple[DimCheckMode, ...] = field((), number=1002)
    blobs_lr: tuple[float, ...] = field((), number=7)
    weight_decay: tuple[float, ...] = field((), number=8)
    loss_weight: tuple[float, ...] = field((), number=35)
    layer: V0LayerParameter | None = field(None, number=1)


@message
class LegacyNetFields:
    """The fields of NetParameter that upgrading removes."""

    input: tuple[str, ...] = field((), number=3)
    input_shape: tuple[BlobShape, ...] = field((), number=8)
    input_dim: tuple[int, ...] = field((), number=4)
    layers: tuple[V1LayerParameter, ...] = field((), number=2)


@message
class LegacySolverFields:
    """The field of SolverParameter that upgrading removes."""

    solver_type: Literal["SGD", "NESTEROV", "ADAGRAD", "RMSPROP", "ADADELTA", "ADAM"] = field(
        "SGD", number=30
    )
