"""Loads the compiled extension and registers its handlers with XLA."""

import importlib
from types import ModuleType

import jax

_extensions: dict[str, ModuleType] = {}


def register(extension: ModuleType, platform: str) -> None:
    """Gives `platform` its kernels: "cuda", or "cpu" for the tests' emulator."""
    for name, handler in extension.handlers().items():
        stages = {"initialize": handler, "execute": handler}
        jax.ffi.register_ffi_target(name, stages, platform="CUDA" if platform == "cuda" else "cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    _extensions[platform] = extension


# At import and not at first use, because a program from jax.export runs without being lowered.
try:
    register(importlib.import_module("jax_ops._cuda"), "cuda")
    _load_error = None
except ImportError as error:
    _load_error = error


def for_any_platform() -> ModuleType | None:
    """For tracing, which does not know the platform."""
    return next(reversed(_extensions.values()), None)


def is_left_out(platform: str) -> bool:
    """Whether it was never built. One that is there and does not load is an error."""
    return platform not in _extensions and isinstance(_load_error, ModuleNotFoundError)


def for_platform(platform: str) -> ModuleType:
    """Raises, with the reason, unless kernels can run on `platform`."""
    if platform in _extensions:
        return _extensions[platform]
    if platform == "cuda":
        raise RuntimeError(
            f"The CUDA extension of jax_ops could not be loaded ({_load_error}). Reinstall jax_ops "
            'on Linux without JAX_OPS_XLA_ONLY, or pass implementation="xla".'
        ) from _load_error
    raise RuntimeError(
        f'implementation="cuda" needs an NVIDIA GPU, but this program is being lowered for '
        f'{platform}. Pass implementation=None or "xla", or install JAX\'s GPU plugin.'
    )
