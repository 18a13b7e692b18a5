"""``jcaffe train``: train a net, fine-tune one, or resume from a snapshot."""

import argparse
import dataclasses
from pathlib import Path

from jcaffe.cli import devices
from jcaffe.cli.flags import add_flag, add_net_flags, parse_comma_list
from jcaffe.errors import Error, FormatError, add_error_location, escape_message


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "solver", required=True, help="the solver's prototxt")
    add_flag(parser, "snapshot", help="a .solverstate to resume from")
    add_flag(
        parser, "weights", type=parse_comma_list, help="weights to fine-tune, separated by commas"
    )
    add_net_flags(parser, phase=None)
    parser.set_defaults(level=None)
    for name, default in (("sigint", "stop"), ("sighup", "snapshot")):
        add_flag(
            parser,
            f"{name}_effect",
            choices=("stop", "snapshot", "none"),
            default=default,
            help=f"the action on {name.upper()} (default: %(default)s)",
        )
    devices.add_device_flags(parser)
    devices.add_host_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.snapshot and args.weights:
        raise Error("pass --snapshot to resume or --weights to fine-tune, not both")
    with devices.connect_hosts(args):
        _train_net(args)
    return 0


def _train_net(args: argparse.Namespace) -> None:
    import jax

    from jcaffe import compile_cache, formats
    from jcaffe.solvers import Signals, Solver
    from jcaffe.solvers.replicas import Replicas
    from jcaffe.solvers.report import log
    from jcaffe.solvers.snapshots import find_weights

    compile_cache.enable()
    # A host that lacks a file must not leave the others waiting.
    hosts = Replicas(jax.devices() if jax.process_count() > 1 else None)
    with hosts.propagate_errors():
        cfg = formats.read_solver(args.solver)
        evidence = args.weights or []
        if args.snapshot:
            learned_net = formats.read_solver_state(args.snapshot).learned_net
            with add_error_location(args.snapshot, FormatError):
                evidence = [find_weights(Path(args.snapshot), learned_net, Path())]
        mesh = devices.select_devices(args.gpu, cfg.solver_mode, cfg.device_id)
    state = dataclasses.replace(
        cfg.train_state,
        level=cfg.train_state.level if args.level is None else args.level,
        stage=(*cfg.train_state.stage, *args.stage),
    )
    local_device = next(device for device in mesh if device.process_index == jax.process_index())
    signals = Signals(SIGINT=args.sigint_effect, SIGHUP=args.sighup_effect, SIGTERM="terminate")
    with signals, jax.default_device(local_device):
        with hosts.propagate_errors():
            solver = Solver(
                dataclasses.replace(
                    cfg, train_state=state, weights=() if args.weights else cfg.weights
                ),
                mesh=mesh if len(mesh) > 1 else None,
                shapes=dict(args.shape),
                engines=dict(args.engine),
                evidence=evidence,
                compute_dtype=args.compute_dtype,
            )
        solver.history.is_kept = False
        if solver.replicas.is_leader and len(mesh) > 1:
            log(f"Training on {len(mesh)} devices, each with a full batch")
        if solver.replicas.is_leader and args.snapshot:
            log(f"Resuming from {escape_message(args.snapshot)}")
        solver.solve(
            solver.restore(args.snapshot)
            if args.snapshot
            else solver.init(weights=args.weights or None),
            signals=signals,
        )
