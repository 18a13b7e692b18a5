"""Elementwise layers."""

import functools
import operator
from typing import Any

from jcaffe.layers import dropout, eltwise, piecewise, power, relu, sigmoid
from jcaffe.layers.forks import mish, relu6, spatial_dropout
from jcaffe.onnx.graph import Graph, Value, Values, Weights
from jcaffe.onnx.lookup import rule

RANDOM_LAYER_MESSAGE = "it draws random numbers in this phase, which an ONNX model cannot reproduce"


def _create_unary_rule(kind: str) -> Any:
    return lambda g, cfg, params, x: g.op(kind, x)


rule(piecewise.abs_val)(_create_unary_rule("Abs"))
rule(mish.mish)(_create_unary_rule("Mish"))
rule(sigmoid.bnll)(_create_unary_rule("Softplus"))
rule(sigmoid.sigmoid)(_create_unary_rule("Sigmoid"))
rule(sigmoid.tanh)(_create_unary_rule("Tanh"))


@rule(relu.relu)
def export_relu(g: Graph, cfg: relu.ReLUParameter, params: Weights, x: Value) -> Value:
    slope = cfg.negative_slope
    return g.op("LeakyRelu", x, alpha=slope) if slope else g.op("Relu", x)


@rule(relu6.relu6)
def export_relu6(g: Graph, cfg: relu6.ReLU6Parameter, params: Weights, x: Value) -> Value:
    y = g.op("Clip", x, 0.0, 6.0)
    return y + g.op("Min", x, 0.0) * cfg.negative_slope if cfg.negative_slope else y


@rule(piecewise.elu)
def export_elu(g: Graph, cfg: piecewise.ELUParameter, params: Weights, x: Value) -> Value:
    return g.op("Elu", x, alpha=cfg.alpha)


@rule(piecewise.clip)
def export_clip(g: Graph, cfg: piecewise.ClipParameter, params: Weights, x: Value) -> Value:
    # If min > max, Caffe returns min and ONNX returns max.
    return g.op("Clip", x, cfg.min, max(cfg.min, cfg.max))


@rule(piecewise.threshold, sharp=True)
def export_threshold(
    g: Graph, cfg: piecewise.ThresholdParameter, params: Weights, x: Value
) -> Value:
    return x > cfg.threshold


@rule(sigmoid.swish)
def export_swish(g: Graph, cfg: sigmoid.SwishParameter, params: Weights, x: Value) -> Value:
    return x * g.op("Sigmoid", x * cfg.beta)


@rule(power.power)
def export_power(g: Graph, cfg: power.PowerParameter, params: Weights, x: Value) -> Value:
    base = x * cfg.scale + cfg.shift
    return base if cfg.power == 1 else base**cfg.power


@rule(power.exp)
def export_exp(g: Graph, cfg: power.ExpParameter, params: Weights, x: Value) -> Value:
    return g.op("Exp", (x * cfg.scale + cfg.shift) * power.compute_log_base(cfg))


@rule(power.log)
def export_log(g: Graph, cfg: power.LogParameter, params: Weights, x: Value) -> Value:
    return g.op("Log", x * cfg.scale + cfg.shift) * (1 / power.compute_log_base(cfg))


@rule(dropout.dropout, spatial_dropout.spatial_dropout)
def export_dropout(
    g: Graph, cfg: dropout.DropoutParameter, params: Weights, x: Any, *, train: bool
) -> Value:
    if cfg.dropout_ratio and (train or cfg.sample_weights_test):
        raise ValueError(RANDOM_LAYER_MESSAGE)
    return dropout.apply_dropout_mask(cfg, x, None)  # type: ignore[return-value]


@rule(eltwise.eltwise)
def export_eltwise(g: Graph, cfg: eltwise.EltwiseParameter, params: Weights, x: Values) -> Value:
    if cfg.operation == "MAX":
        return g.op("Max", *x)
    if cfg.operation == "PROD":
        return functools.reduce(operator.mul, x)
    return functools.reduce(operator.add, map(operator.mul, x, cfg.coeff) if cfg.coeff else x)
