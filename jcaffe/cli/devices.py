"""Flags for devices, hosts, precision and iteration counts."""

import argparse
import contextlib
import errno
import socket
from collections.abc import Iterator
from typing import Any

from jcaffe.cli.flags import add_flag, parse_comma_list
from jcaffe.errors import Error


def _parse_device_ids(text: str) -> str | list[int]:
    if text == "all":
        return text
    ids = parse_comma_list(text)
    if not all(item.strip().isdecimal() for item in ids) or len(set(map(int, ids))) < len(ids):
        raise argparse.ArgumentTypeError(
            f'{text!r} is neither "all" nor distinct indices, such as 0,1'
        )
    return list(map(int, ids))


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_iterations_flag(parser: argparse.ArgumentParser, unit: str) -> None:
    """Add ``--iterations``, with Caffe's default. ``unit`` names what is counted."""
    add_flag(
        parser,
        "iterations",
        type=_parse_positive_int,
        default=50,
        help=f"the number of {unit} (default: 50)",
    )


def add_gpu_flag(parser: argparse.ArgumentParser) -> None:
    """Add ``--gpu``, whose value `select_devices` takes."""
    add_flag(
        parser, "gpu", type=_parse_device_ids, metavar="IDS", help='devices, such as 0,1, or "all"'
    )


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    """Add ``--gpu`` and ``--compute_dtype``."""
    add_gpu_flag(parser)
    add_flag(
        parser,
        "compute_dtype",
        choices=("float32", "tf32", "bfloat16"),
        help="reduced precision: weights, statistics and losses stay float32",
    )


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `connect_hosts` reads."""
    add_flag(
        parser, "coordinator", metavar="HOST:PORT", help="multi-host: the address of process 0"
    )
    add_flag(
        parser,
        "num_processes",
        type=_parse_positive_int,
        help="multi-host: the number of processes",
    )
    add_flag(parser, "process_id", type=int, help="multi-host: this process's index, from 0")


def _check_bindable(host: str, port: int) -> None:
    """Raise `OSError` where JAX's coordinator would crash, or would share a port with another."""
    errors = []
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            errors.append(error)  # "localhost" can name an IPv6 address that the host lacks.
    if len(errors) == len(addresses):
        raise errors[0]


@contextlib.contextmanager
def connect_hosts(args: argparse.Namespace) -> Iterator[None]:
    """Initialize `jax.distributed` if the flags request it, and report a failed collective."""
    import jax

    settings = (args.coordinator, args.num_processes, args.process_id)
    if all(value is None for value in settings):
        yield
        return
    if None in settings or not 0 <= args.process_id < args.num_processes:
        raise Error(
            "multi-host training requires --coordinator, --num_processes and "
            "--process_id, with 0 <= process_id < num_processes"
        )
    host, _, port = args.coordinator.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 2**16):
        raise Error(
            "--coordinator must be HOST:PORT, with a port from 1 to 65535, not "
            f'"{args.coordinator}"'
        )
    if args.process_id == 0:
        try:
            _check_bindable(host.strip("[]"), int(port))
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise Error(
                f"--coordinator {args.coordinator}: process 0 cannot bind to it: {reason}"
            ) from error
    jax.distributed.initialize(
        *settings,
        coordinator_bind_address=args.coordinator,  # JAX would listen on every interface.
        cluster_detection_method="deactivate",
    )
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"a multi-host step failed. Has another process exited? {reason}") from error


def select_devices(
    ids: str | list[int] | None, mode: str | None = None, device_id: int = 0
) -> list[Any]:
    """Return the devices, on every host, that ``--gpu`` or else ``solver_mode`` selects."""
    import jax

    from jcaffe.solvers.report import log

    on_cpu = jax.default_backend() == "cpu"
    is_gpu_requested = ids or mode == "GPU"
    backend = "cpu" if mode == "CPU" and not ids else None
    ids = ids or [device_id if mode == "GPU" and not on_cpu else 0]
    devices = []
    for process in range(jax.process_count()):
        available = [device for device in jax.devices(backend) if device.process_index == process]
        if ids != "all" and (max_id := int(max(ids))) >= len(available):
            raise Error(
                f"there is no device {max_id}: JAX finds {len(available)} "
                f"({available[0].device_kind}), numbered from 0"
            )
        devices += available if isinstance(ids, str) else [available[i] for i in ids]
    if on_cpu and is_gpu_requested and jax.process_index() == 0:
        log("A GPU is requested, but JAX finds no accelerator. Running on the CPU.")
    return devices
