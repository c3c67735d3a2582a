"""The GPU that a plan is for, and whether this build's kernels can run on it."""

import re
from types import ModuleType
from typing import NamedTuple

import jax

_LEAST_ARCHITECTURE = 80


class Device(NamedTuple):
    architecture: int
    """The compute capability, times ten."""
    multiprocessors: int
    shared_bytes_per_block: int
    driver: int = 0
    """The newest CUDA that it runs, as 13020 for 13.2; or 0 if that is not known."""


# Stands for a GPU that is not known. No other wants more workspace.
H100 = Device(90, 132, 227 * 1024)


def local_device(extension: ModuleType) -> Device | None:
    """None on a machine with no driver, which can still lower a program for another."""
    ordinals = (d.local_hardware_id for d in jax.local_devices() if d.platform == "gpu")
    described, driver = extension.describe_device(next(ordinals, 0))
    # A driver that is too old answers no question but that of its version.
    return Device(*(described or H100)[:3])._replace(driver=driver) if driver else None


def why_unsupported(extension: ModuleType, device: Device) -> str:
    """Empty if the kernels run there."""
    capability, needed = _dotted(device.architecture, 10), extension.cuda_version
    if device.architecture < _LEAST_ARCHITECTURE:
        return f"this GPU has compute capability {capability}, and the kernels need 8.0"
    built = re.findall(r"(\d+)([af]?)(-real|-virtual|)", extension.architectures)
    has_binary = has_ptx = False
    for number, variant, kind in built:
        later = device.architecture - int(number)
        is_in_family = 0 <= later <= device.architecture % 10 and not (variant == "a" and later)
        has_binary |= kind != "-virtual" and is_in_family
        has_ptx |= kind != "-real" and (is_in_family if variant else later >= 0)
    if has_binary:
        needed -= needed % 1000  # Any driver of the same major version runs a binary.
    if 0 < device.driver < needed:
        return (
            f"the driver supports CUDA {_dotted(device.driver // 10, 100)}, and this build needs "
            f"{_dotted(needed // 10, 100)}"
        )
    if not (has_binary or has_ptx):
        return (
            f"a build for {extension.architectures} has no code for compute capability {capability}"
        )
    return ""


def _dotted(number: int, base: int) -> str:
    return f"{number // base}.{number % base}"
