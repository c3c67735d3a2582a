"""Builds and runs hopper_wrappers.cu."""

import shutil
import subprocess

import pytest
from emulator import ROOT
from harness import IS_HOPPER


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_each_wrapper_on_one_tile(tmp_path):
    flags = ["-std=c++20", "-gencode=arch=compute_90a,code=sm_90a", "--expt-relaxed-constexpr"]
    source, program = ROOT / "tests/gpu/hopper_wrappers.cu", tmp_path / "wrappers"
    subprocess.run(
        [
            "nvcc",
            *flags,
            f"-I{ROOT / 'cuda'}",
            source,
            ROOT / "cuda/common/device.cc",
            "-o",
            program,
        ],
        check=True,
    )
    if not IS_HOPPER:  # Only now, so that any machine notices when the program stops compiling.
        pytest.skip("it compiles, but needs Hopper to run")
    assert subprocess.check_output([program], text=True, timeout=60).split() == [
        *["LoadBox", "MultiplyRows", "MultiplyRows32", "MultiplyColumns"],
        *["MultiplyColumns80", "MultiplyColumns96", "MultiplyTransposed"],
        *["StoreMatrices", "StoreBox", "StoreBytes", "LoadBytes", "AddFloats", "SendToBlock"],
    ]
