"""Selects and compiles the part of a plan that one call of a net needs."""

from typing import NamedTuple

from jcaffe.graph.ir import Plan
from jcaffe.passes.perturbations import add_perturbations
from jcaffe.passes.prune import prune_plan
from jcaffe.passes.total_loss import add_total_loss, get_loss_name
from jcaffe.runtime.blob_arguments import check_required_inputs
from jcaffe.runtime.compiler import Program, compile_plan
from jcaffe.runtime.options import ExecutionOptions


class Request(NamedTuple):
    """The static arguments of a call, which select its program.

    Attributes:
        input_blobs: The blobs that the caller feeds.
        output_blobs: The blobs to return.
        keep_sink_nodes: Whether layers without tops, such as writers, also run.
        include_loss: Whether the weighted loss is an additional output.
        perturbed_blobs: The blobs to which the caller adds a perturbation.
    """

    input_blobs: frozenset[str]
    output_blobs: tuple[str, ...]
    keep_sink_nodes: bool
    include_loss: bool = False
    perturbed_blobs: frozenset[str] = frozenset()


def prune_for_request(plan: Plan, request: Request) -> Plan:
    """The nodes of ``plan`` between the request's inputs and outputs."""
    outputs = request.output_blobs
    if request.include_loss:
        plan, outputs = add_total_loss(plan), (*outputs, get_loss_name(plan))
    return prune_plan(plan, request.input_blobs, outputs, keep_sink_nodes=request.keep_sink_nodes)


def compile_request(plan: Plan, request: Request, options: ExecutionOptions) -> Program:
    """Compile the program of ``request``. Raises `NetError` if it lacks a required input."""
    pruned = prune_for_request(plan, request)
    check_required_inputs(plan, pruned, request.input_blobs)
    if request.perturbed_blobs:
        pruned = add_perturbations(pruned, request.perturbed_blobs)
    return compile_plan(pruned, options)
