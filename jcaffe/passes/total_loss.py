"""Adds a net's total loss to a plan, as one more blob."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.graph.ir import Plan, Value, create_node
from jcaffe.graph.names import make_unique_name


def get_loss_name(plan: Plan) -> str:
    """The name of the blob that `add_total_loss` adds."""
    return make_unique_name("(loss)", plan.shapes)


def add_total_loss(plan: Plan) -> Plan:
    """Add a blob: the weighted sum of every top that has a ``loss_weight``."""
    weights, name = plan.loss_weights, get_loss_name(plan)
    node = create_node(name, _weighted_sum, tuple(weights), name, tuple(weights.values()))
    return dataclasses.replace(
        plan, nodes=(*plan.nodes, node), values={**plan.values, name: Value(())}
    )


def _weighted_sum(weights: tuple[float, ...], params: Any, xs: tuple[jax.Array, ...]) -> jax.Array:
    dtype = jnp.result_type(jnp.float32, *xs)
    terms = (weight * x.sum(dtype=dtype) for weight, x in zip(weights, xs, strict=True))
    return sum(terms, jnp.zeros((), dtype))
