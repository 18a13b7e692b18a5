"""``jcaffe device_query``: describe the devices that JAX finds."""

import argparse

from jcaffe.cli import devices


def add_flags(parser: argparse.ArgumentParser) -> None:
    devices.add_gpu_flag(parser)


def run_command(args: argparse.Namespace) -> int:
    import jax

    selected = devices.select_devices(args.gpu) if args.gpu else jax.local_devices()
    print(f"JAX {jax.__version__}, on {jax.default_backend()}")
    for device in selected:
        memory = device.memory_stats() or {}
        properties = {
            "Device id": jax.devices().index(device),
            "Name": device.device_kind,
            "Platform": device.platform,
            "Compute capability": getattr(device, "compute_capability", None),
            "Cores": getattr(device, "core_count", None),
            "Bytes that JAX may use": memory.get("bytes_limit"),
            "Bytes in use": memory.get("bytes_in_use"),
        }
        for name, value in properties.items():
            if value is not None:
                print(f"{name + ':':<24}{value}")
    return 0
