"""Checks a solver's settings, and builds the nets that they name."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from jcaffe import formats
from jcaffe.errors import SolverError, describe_value, format_suggestions
from jcaffe.graph.phase_rules import is_layer_included
from jcaffe.net import Net
from jcaffe.schema import NetParameter, NetState, SolverParameter, from_proto, to_proto
from jcaffe.solvers.given_nets import NET_FIELDS, GivenNets, has_implicit_test_net

_MIN_VALUES = {
    "iter_size": 1,
    "average_loss": 1,
    "max_iter": 0,
    "display": 0,
    "snapshot": 0,
    "test_interval": 0,
}
# Caffe's name for settings that other libraries name differently.
_SYNONYMS = {
    **dict.fromkeys(("lr", "learning_rate"), "base_lr"),
    **dict.fromkeys(("epochs", "num_epochs", "steps", "num_steps", "iterations"), "max_iter"),
    **dict.fromkeys(("tx", "opt", "optimiser"), "optimizer"),
    "seed": "random_seed",
}
# Advice for keywords that are no settings, and whose closest match would mislead.
_ADVICE = {
    "batch_size": " It is the size of the batches that you pass, or a data layer's field.",
    "params": " To start from arrays, use solver.init()._replace(params=params).",
    "phase": " A solver trains its net in the train phase, and tests it in the test phase.",
}


def apply_overrides(cfg: SolverParameter, changes: Mapping[str, Any]) -> SolverParameter:
    """Return ``cfg`` with ``changes`` applied. A repeated field accepts a value or a sequence."""
    defaults = {field.name: field.default for field in dataclasses.fields(cfg)}
    values: dict[str, Any] = {}
    for name, value in changes.items():
        if name not in defaults:
            hint = _ADVICE.get(name) or format_suggestions(name, defaults)
            hint = f' Did you mean "{_SYNONYMS[name]}"?' if name in _SYNONYMS else hint
            raise SolverError(f'a solver has no setting "{name}".{hint}')
        repeated = defaults[name] == ()
        items = value if repeated and isinstance(value, list | tuple) else [value]
        items = tuple(os.fspath(x) if isinstance(x, os.PathLike) else x for x in items)
        values[name] = items if repeated else items[0]
        if "net_param" in name:
            if not all(isinstance(item, NetParameter | None) for item in items):
                raise SolverError(
                    f"{name} must be a Net or a NetParameter, not {describe_value(value)}. Pass a "
                    f"path as {name.removesuffix('_param')}="
                )
            continue
        try:  # Protobuf checks the type.
            message = to_proto(SolverParameter(**{name: values[name]}))
        except (TypeError, ValueError, AttributeError) as error:
            is_schedule = name == "base_lr" and callable(value)
            reason = "put a schedule in an optax optimizer=" if is_schedule else error
            raise SolverError(f"{name} cannot be {describe_value(value)}: {reason}") from None
        values[name] = getattr(from_proto(message), name)
    return dataclasses.replace(cfg, **values)


def check_settings(cfg: SolverParameter, given: GivenNets) -> None:
    """Raise `SolverError` for out-of-range or inconsistent settings."""
    for name, minimum in _MIN_VALUES.items():
        if getattr(cfg, name) < minimum:
            raise SolverError(f"{name} must be at least {minimum}, not {getattr(cfg, name)}")
    for name, value in vars(cfg).items():
        if isinstance(value, float) and not math.isfinite(value) and name != "clip_gradients":
            raise SolverError(f"{name} must be a finite number, not {value}")
    if len(net_fields := [name for name in NET_FIELDS if getattr(cfg, name)]) != 1:
        found = " and ".join(net_fields) or "none"
        raise SolverError(f"set exactly one of {', '.join(NET_FIELDS)}; it has {found}")
    count, named_count = len(cfg.test_iter), len(cfg.test_net) + len(cfg.test_net_param)
    is_given = given.train is not None or bool(given.tests)
    if is_given and not count:
        count = named_count or int(has_implicit_test_net(given.train))  # type: ignore[arg-type]
        if cfg.test_interval and not count:
            raise SolverError("test_interval needs test_iter, the number of batches in each test")
    elif count < named_count or (count > named_count and not (cfg.net or cfg.net_param)):
        raise SolverError(f"test_iter has {count} values for {named_count} test nets")
    if len(cfg.test_state) not in (0, count):
        raise SolverError(f"test_state has {len(cfg.test_state)} values for {count} test nets")
    if count and not (cfg.test_interval or is_given):
        raise SolverError("test_iter needs a test_interval above 0")
    if cfg.test_iter and min(cfg.test_iter) < 1:
        raise SolverError(f"test_iter must be at least 1, not {min(cfg.test_iter)}")


def count_test_batches(cfg: SolverParameter, index: int, iteration: int) -> int:
    """Return the number of batches that test net ``index`` reads before ``iteration``."""
    if not (cfg.test_iter and cfg.test_interval):
        return 0
    first = 0 if cfg.test_initialization else cfg.test_interval
    return len(range(first, iteration, cfg.test_interval)) * cfg.test_iter[index]


def get_test_length(cfg: SolverParameter, index: int, user_batches: Any) -> int:
    """Return the number of batches in one test: ``test_iter``, or else all of ``user_batches``."""
    if cfg.test_iter:
        return cfg.test_iter[index]
    if isinstance(user_batches, Sized) and user_batches:
        return 1 if isinstance(user_batches, Mapping) else len(user_batches)
    raise SolverError(
        "a test needs a list of batches, or the setting test_iter, the number of batches to read"
    )


def build_nets(
    cfg: SolverParameter,
    given: GivenNets,
    root: Path,
    shapes: Mapping[str, Sequence[int]],
    options: dict[str, Any],
) -> list[Net]:
    """Return the training net, followed by the test nets in Caffe's order.

    ``shapes`` and ``options`` are arguments of `Net`. They override those of the ``given`` nets.
    """
    read_net = functools.cache(lambda path: formats.read_net(root / path))
    train = given.train or cfg.net_param or cfg.train_net_param
    train = train or read_net(cfg.net or cfg.train_net)
    tests = [*(given.tests or cfg.test_net_param), *map(read_net, cfg.test_net)]
    tests += [train] * (len(cfg.test_iter) - len(tests))
    if not tests and given.train and has_implicit_test_net(given.train):
        tests = [train]
    sources = [train, *tests]
    overrides = [cfg.train_state, *(cfg.test_state or [NetState()] * len(tests))]
    states = [
        _merge_net_states("TEST" if index else "TRAIN", _get_net_state(source), override)
        for index, (source, override) in enumerate(zip(sources, overrides, strict=True))
    ]
    tops = [_list_top_names(source, state) for source, state in zip(sources, states, strict=True)]
    all_tops = set().union(*tops)
    nets: list[Net] = []
    for source, state, net_tops in zip(sources, states, tops, strict=True):
        arguments: dict[str, Any] = options | {
            "phase": str(state.phase).lower(),
            "level": state.level or 0,
        }
        # Unknown names are passed through, so that the first net raises for them.
        net_shapes = {n: s for n, s in shapes.items() if n in net_tops or n not in all_tops}
        if not isinstance(source, Net):
            definition = dataclasses.replace(source, state=NetState())
            arguments |= {"stages": state.stage, "root": root, "shapes": net_shapes}
            nets.append(Net(definition, **arguments))
            continue
        arguments["stages"] = state.stage[len(source.definition.state.stage) :]
        if nets and source is train:
            arguments["train"] = None  # A test does not inherit train=True.
        nets.append(_adapt_net(source, net_tops, net_shapes, arguments))
    return nets


def _adapt_net(
    net: Net, tops: set[str], shapes: Mapping[str, Sequence[int]], arguments: dict[str, Any]
) -> Net:
    """Return ``net`` with these arguments, which is the same object if it has them already."""
    current = net.get_arguments()
    inherited_shapes = {name: shape for name, shape in current["shapes"].items() if name in tops}
    arguments = arguments | {
        "shapes": inherited_shapes | dict(shapes),
        "engines": net.engines | dict(arguments.get("engines", {})),
    }
    changes = {name: value for name, value in arguments.items() if value != current[name]}
    return net.replace(**changes) if changes else net


def _get_net_state(source: Net | NetParameter) -> NetState:
    if isinstance(source, NetParameter):
        return source.state
    return NetState(level=source.level, stage=(*source.definition.state.stage, *source.stages))


def _merge_net_states(phase: Any, base: NetState, override: NetState) -> NetState:
    level = base.level if override.level is None else override.level
    phase = override.phase or base.phase or phase
    return NetState(phase=phase, level=level, stage=(*base.stage, *override.stage))


def _list_top_names(source: Net | NetParameter, state: NetState) -> set[str]:
    net = source.definition if isinstance(source, Net) else source
    # `Net` raises for a layer with both include and exclude rules, with its source location.
    kept = (x for x in net.layer if (x.include and x.exclude) or is_layer_included(x, state))
    return {top for layer in kept for top in layer.top}
