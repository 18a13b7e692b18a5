"""The settings and the nets of a solver that is given a `Net` instead of a definition."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jcaffe.errors import SolverError, describe_value
from jcaffe.net import Net
from jcaffe.net.identity import has_mutable_config
from jcaffe.schema import SolverParameter

SOURCE = "<solver>"  # The file name in errors about settings that are all keyword arguments.
NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_TEST_NET_FIELDS = ("test_net", "test_net_param")
_RULE_FIELDS = ("type", "momentum", "momentum2", "rms_decay", "delta")
_RATE_FIELDS = ("base_lr", "lr_policy", "gamma", "power", "stepsize", "stepvalue")


class GivenNets(NamedTuple):
    """The `Net` objects among a solver's arguments."""

    train: Net | None
    tests: tuple[Net, ...]


def extract_nets(
    settings: Any, changes: Mapping[str, Any]
) -> tuple[SolverParameter, dict[str, Any], GivenNets]:
    """Return a solver's arguments with each `Net` replaced by its definition, and those nets."""
    changes = dict(changes)
    if isinstance(settings, Net):
        if repeated := [name for name in NET_FIELDS if name in changes]:
            raise SolverError(f"the first argument is a net, so {repeated[0]}= cannot be given")
        settings, changes["net_param"] = None, settings
    if not isinstance(settings, SolverParameter | None):
        raise SolverError(
            "the first argument must be a Net or a SolverParameter, not "
            f"{describe_value(settings)}. For a solver file, use Solver.from_prototxt"
        )
    fields = [name for name in NET_FIELDS if isinstance(changes.get(name), Net)]
    train = changes.pop(fields[0]) if fields else None
    if train is not None:
        field = "train_net_param" if fields[0].startswith("train") else "net_param"
        settings = dataclasses.replace(
            settings or SolverParameter(lr_policy="fixed", source=SOURCE),
            **{name: "" if name.endswith("net") else None for name in NET_FIELDS}  # type: ignore[arg-type]
            | {field: train.definition},
        )
    settings, tests = settings or SolverParameter(), list[Net]()
    for name in _TEST_NET_FIELDS:
        value = changes.get(name, ())
        values = value if isinstance(value, list | tuple) else [value]
        if values and all(isinstance(each, Net) for each in values):
            tests += values
            del changes[name]
    if tests:
        if any(changes.get(name) for name in _TEST_NET_FIELDS):
            raise SolverError("test nets must all be Net objects, or all be definitions")
        definitions = tuple(net.definition for net in tests)
        settings = dataclasses.replace(settings, test_net=(), test_net_param=definitions)
    return settings, changes, GivenNets(train, tuple(tests))


def check_optimizer_choice(changes: Mapping[str, Any], optimizer: Any) -> None:
    """Raise unless keyword arguments alone define the update, and none of them is ignored."""
    has_rate = optimizer is None or callable(optimizer)
    if has_rate and "base_lr" not in changes:
        raise SolverError(
            "no learning rate is set: pass base_lr=, or an optimizer such as optax.adam(1e-3)"
        )
    ignored_fields = (*_RULE_FIELDS, *(() if has_rate else _RATE_FIELDS))
    for name in ignored_fields if optimizer is not None else ():
        if name in changes:
            raise SolverError(f"{name} has no effect with this optimizer=; set it in the optimizer")


def has_implicit_test_net(net: Net) -> bool:
    """Whether the net's layers can also be a test net, without more data or side effects."""
    has_rules = any(spec.include or spec.exclude for spec in net.definition.layer)
    return not (has_rules or net.on_host or any(map(has_mutable_config, net.plan.nodes)))
