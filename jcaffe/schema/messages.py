"""The messages that describe nets and solvers. Each layer's module declares its own block."""

import builtins
import dataclasses
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from jcaffe.schema.declare import (
    Enum,
    Int64,
    field,
    get_block_name,
    get_fields,
    message,
    metadata_field,
)

T = TypeVar("T")

Phase = Annotated[Literal["TRAIN", "TEST"], Enum("Phase", top_level=True)]
Engine = Annotated[Literal["DEFAULT", "CAFFE", "CUDNN"], Enum("Engine")]
DimCheckMode = Annotated[Literal["STRICT", "PERMISSIVE"], Enum("DimCheckMode")]


@message
class BlobShape:
    """The shape of a blob.

    Attributes:
        dim: The size of each axis.
    """

    dim: tuple[Int64, ...] = field((), number=1, label="packed")


@message
class FillerParameter:
    """The initializer of a blob.

    Attributes:
        type: The filler's name, such as ``"constant"``, ``"gaussian"`` or ``"xavier"``.
        value: The value for ``constant``.
        min: The lower bound for ``uniform``.
        max: The upper bound for ``uniform``.
        mean: The mean for ``gaussian``.
        std: The standard deviation for ``gaussian``.
        sparse: For ``gaussian``, each value is nonzero with probability ``sparse / shape[0]``. -1
            disables sparsity.
        variance_norm: The count that normalises the variance for ``xavier`` and ``msra``.
        diag_val: The diagonal for FlowNet's ``diagonal``.
        initializer: A `jcaffe.fillers.Initializer` that replaces the other fields, or None.
    """

    type: str = field("constant", number=1)
    value: float = field(0.0, number=2)
    min: float = field(0.0, number=3)
    max: float = field(1.0, number=4)
    mean: float = field(0.0, number=5)
    std: float = field(1.0, number=6)
    sparse: int = field(-1, number=7)
    variance_norm: Literal["FAN_IN", "FAN_OUT", "AVERAGE"] = field("FAN_IN", number=8)
    diag_val: tuple[float, ...] = ()  # A FlowNet extension.
    initializer: Any = metadata_field(None, compare=True)


@message
class ParamSpec:
    """The sharing and training settings of one parameter blob.

    Attributes:
        name: Blobs with the same non-empty name are shared.
        share_mode: ``"STRICT"`` requires shared blobs to have equal shapes, and ``"PERMISSIVE"``
            equal element counts. None means ``"STRICT"``.
        lr_mult: The multiplier of the learning rate, or None if unset.
        decay_mult: The multiplier of the weight decay, or None if unset.
    """

    name: str = field("", number=1)
    share_mode: DimCheckMode | None = field(None, number=2)
    lr_mult: float | None = field(None, number=3, proto_default=1.0)
    decay_mult: float | None = field(None, number=4, proto_default=1.0)


@message
class NetState:
    """The state that layers' ``include`` and ``exclude`` rules are tested against.

    States are merged, so an unset field is None.

    Attributes:
        phase: ``"TRAIN"`` or ``"TEST"``.
        level: The level that ``min_level`` and ``max_level`` are compared with.
        stage: The names of the active stages.
    """

    phase: Phase | None = field(None, number=1, proto_default="TEST")
    level: int | None = field(None, number=2)
    stage: tuple[str, ...] = field((), number=3)


@message
class NetStateRule:
    """A condition on a `NetState`, which is met if every field that is set matches.

    Attributes:
        phase: The required phase.
        min_level: The minimum level, inclusive.
        max_level: The maximum level, inclusive.
        stage: Stages that must all be active.
        not_stage: Stages that must all be inactive.
    """

    phase: Phase | None = field(None, number=1)
    min_level: int | None = field(None, number=2)
    max_level: int | None = field(None, number=3)
    stage: tuple[str, ...] = field((), number=4)
    not_stage: tuple[str, ...] = field((), number=5)


@message
class LayerParameter:
    """The definition of one layer.

    Attributes:
        name: The layer's name.
        type: Its registered type, such as ``"Convolution"``.
        bottom: The names of its input blobs.
        top: The names of its output blobs.
        phase: Overrides the net's phase for this layer.
        loss_weight: The weight of each top in the loss.
        param: The settings of each parameter blob.
        blobs: Parameter values that are embedded in the definition.
        propagate_down: Whether each bottom receives a gradient.
        include: The layer is kept only if one of these rules is met.
        exclude: The layer is removed if one of these rules is met.
        blocks: The blocks that are set, such as ``convolution_param``, as dataclasses.
        python_value: The function of a composed Lambda layer, or the array of a Constant layer,
            in a wrapper whose ``layer`` attribute is the implementation. Otherwise None.
        top_dtype: The dtype that a composed Input layer declares for its tops.
        has_implied_loss_weight: Whether an expression of losses, not the user, set ``loss_weight``.
        sharing_group: A name that is equal for the copies of a layer in a shared block, or empty.
        line: The line of the prototxt on which the layer starts.
        parse_error: Why a block or field failed to parse. It is raised only if the net keeps the
            layer, because deploy nets often contain a fork's training layers.
    """

    name: str = field("", number=1)
    type: str = field("", number=2)
    bottom: tuple[str, ...] = field((), number=3)
    top: tuple[str, ...] = field((), number=4)
    phase: Phase | None = field(None, number=10)
    loss_weight: tuple[float, ...] = field((), number=5)
    param: tuple[ParamSpec, ...] = field((), number=6)
    blobs: tuple[np.ndarray, ...] = dataclasses.field(
        default=(), compare=False, metadata={"number": 7}
    )
    propagate_down: tuple[bool, ...] = field((), number=11)
    include: tuple[NetStateRule, ...] = field((), number=8)
    exclude: tuple[NetStateRule, ...] = field((), number=9)
    blocks: tuple[Any, ...] = metadata_field((), compare=True)
    python_value: Any = metadata_field(None, compare=True)
    top_dtype: str = metadata_field("float32", compare=True)
    has_implied_loss_weight: bool = metadata_field(False)
    sharing_group: str = metadata_field("")
    line: int | None = metadata_field(None)
    parse_error: str | None = metadata_field(None)

    def get_block(self, cls: builtins.type[T]) -> T:
        """Return one of the layer's blocks.

        Args:
            cls: The block's class, decorated with `config`.

        Returns:
            The block as parsed, or with its defaults if the layer does not set it.

        Raises:
            ValueError: If a required field is missing.
        """
        name = get_block_name(cls)
        parsed = next((block for block in self.blocks if get_block_name(type(block)) == name), None)
        if type(parsed) is cls:
            return parsed
        # The block may have been read before a notebook cell declared its class again.
        values = {key: getattr(parsed, key) for key in get_fields(cls) if hasattr(parsed, key)}
        return instantiate_message(cls, values, name)


def instantiate_message(cls: type[T], values: dict[str, Any], name: str) -> T:
    """Return ``cls(**values)``. Raise `ValueError` if ``values`` lacks a required field."""
    for spec in get_fields(cls).values():
        if spec.default is dataclasses.MISSING and spec.name not in values:
            raise ValueError(f"{name} is missing the required field {spec.name}")
    return cls(**values)


@message
class NetParameter:
    """The definition of a net, in the current format.

    Attributes:
        name: The net's name.
        force_backward: Whether to compute gradients for blobs that no parameter's gradient needs.
        state: The default phase, level and stages.
        debug_info: Whether Caffe logs the magnitude of each blob.
        layer: The layers, in execution order.
        source: The file name used in error messages.
    """

    name: str = field("", number=1)
    force_backward: bool = field(False, number=5)
    state: NetState = field(NetState(), number=6)
    debug_info: bool = field(False, number=7)
    layer: tuple[LayerParameter, ...] = field((), number=100)
    source: str = metadata_field("<string>")


@message
class SolverParameter:
    """The settings of a solver, in the current format.

    Attributes:
        net: The path of a prototxt that defines both the train net and test nets.
        net_param: An inline alternative to ``net``.
        train_net: The path of the train net's prototxt.
        test_net: The path of each test net's prototxt.
        train_net_param: An inline alternative to ``train_net``.
        test_net_param: An inline alternative to ``test_net``.
        train_state: The state that selects the train net's layers.
        test_state: The state that selects each test net's layers.
        test_iter: The number of batches to evaluate for each test net.
        test_interval: The number of iterations between tests.
        test_compute_loss: Whether tests report the mean loss.
        test_initialization: Whether to test before the first iteration.
        base_lr: The base learning rate.
        display: The number of iterations between log records, or 0 for none.
        average_loss: The number of iterations over which the logged loss is averaged.
        max_iter: The total number of iterations.
        iter_size: The number of batches whose gradients are accumulated per iteration.
        lr_policy: The learning rate schedule, such as ``"step"`` or ``"poly"``.
        gamma: The schedule's decay factor.
        power: The exponent for the ``inv`` and ``poly`` schedules.
        momentum: The momentum coefficient. It is Adam's beta1 and AdaDelta's decay rate.
        weight_decay: The regularization coefficient.
        regularization_type: ``"L1"`` or ``"L2"``.
        stepsize: The interval for the ``step`` schedule, and the midpoint for ``sigmoid``.
        stepvalue: The iterations at which the ``multistep`` schedule decays.
        clip_gradients: The maximum global L2 norm of the gradients. Negative disables clipping.
        snapshot: The number of iterations between snapshots, or 0 for none.
        snapshot_prefix: The path prefix of snapshot files.
        snapshot_diff: Whether snapshots include the blobs' diffs.
        snapshot_format: ``"BINARYPROTO"`` or ``"HDF5"``.
        solver_mode: ``"CPU"``, ``"GPU"``, or None for JAX's default device.
        device_id: The index of the GPU.
        random_seed: The random seed. A negative value means unset.
        type: The update rule, such as ``"SGD"`` or ``"Adam"``.
        delta: The epsilon for AdaGrad, RMSProp, AdaDelta and Adam.
        momentum2: Adam's beta2.
        rms_decay: RMSProp's decay rate.
        debug_info: Whether to log the magnitude of each blob and gradient.
        snapshot_after_train: Whether to write a snapshot after the last iteration.
        layer_wise_reduce: Whether Caffe overlaps its all-reduce with the backward pass.
        weights: The paths of weights files to fine-tune.
        source: The file name used in error messages.
    """

    net: str = field("", number=24)
    net_param: NetParameter | None = field(None, number=25)
    train_net: str = field("", number=1)
    test_net: tuple[str, ...] = field((), number=2)
    train_net_param: NetParameter | None = field(None, number=21)
    test_net_param: tuple[NetParameter, ...] = field((), number=22)
    train_state: NetState = field(NetState(), number=26)
    test_state: tuple[NetState, ...] = field((), number=27)
    test_iter: tuple[int, ...] = field((), number=3)
    test_interval: int = field(0, number=4)
    test_compute_loss: bool = field(False, number=19)
    test_initialization: bool = field(True, number=32)
    base_lr: float = field(0.0, number=5)
    display: int = field(0, number=6)
    average_loss: int = field(1, number=33)
    max_iter: int = field(0, number=7)
    iter_size: int = field(1, number=36)
    lr_policy: str = field("", number=8)
    gamma: float = field(0.0, number=9)
    power: float = field(0.0, number=10)
    momentum: float = field(0.0, number=11)
    weight_decay: float = field(0.0, number=12)
    regularization_type: str = field("L2", number=29)
    stepsize: int = field(0, number=13)
    stepvalue: tuple[int, ...] = field((), number=34)
    clip_gradients: float = field(-1.0, number=35)
    snapshot: int = field(0, number=14)
    snapshot_prefix: str = field("", number=15)
    snapshot_diff: bool = field(False, number=16)
    snapshot_format: Literal["HDF5", "BINARYPROTO"] = field("BINARYPROTO", number=37)
    solver_mode: Literal["CPU", "GPU"] | None = field(None, number=17, proto_default="GPU")
    device_id: int = field(0, number=18)
    random_seed: Int64 = field(-1, number=20)
    type: str = field("SGD", number=40)
    delta: float = field(1e-8, number=31)
    momentum2: float = field(0.999, number=39)
    rms_decay: float = field(0.99, number=38)
    debug_info: bool = field(False, number=23)
    snapshot_after_train: bool = field(True, number=28)
    layer_wise_reduce: bool = field(True, number=41)
    weights: tuple[str, ...] = field((), number=42)
    source: str = metadata_field("<string>")
