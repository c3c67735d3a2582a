"""Builds and loads the CPU emulator, which runs the real kernels without a GPU."""

import ctypes
import fcntl
import importlib.util
import subprocess
import sys
from pathlib import Path

import cmake
import jax
import nanobind
import ninja

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = ROOT / "build" / "emulator"
LIBRARY = BUILD_DIR / "emulator.so"
NINJA = Path(ninja.BIN_DIR) / "ninja"


def run_tool(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"The emulator failed to build:\n{done.stdout}{done.stderr}")
    return done.stdout


def build():
    """Brings LIBRARY up to date with the sources."""
    BUILD_DIR.mkdir(parents=True, exist_ok=True)
    with open(BUILD_DIR / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test workers may ask at once.
        run_tool(
            Path(cmake.CMAKE_BIN_DIR) / "cmake",
            *("-S", Path(__file__).parent, "-B", BUILD_DIR, "-G", "Ninja"),
            f"-DCMAKE_MAKE_PROGRAM={NINJA}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dnanobind_DIR={nanobind.cmake_dir()}",
            f"-DKERNEL_DIR={ROOT / 'cuda'}",
            f"-DXLA_FFI_INCLUDE_DIR={jax.ffi.include_dir()}",
        )
        run_tool(NINJA, "-C", BUILD_DIR)


class Emulator:
    def __init__(self, library=LIBRARY):
        self._library = ctypes.CDLL(str(library))
        spec = importlib.util.spec_from_file_location("_cuda", library)
        self.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.extension)

    def set_reversed(self, reversed_order):
        self._library.SetReversed(ctypes.c_bool(reversed_order))

    def set_hopper(self, is_hopper):
        self._library.SetHopper(ctypes.c_bool(is_hopper))
