"""Programs saved with jax.export must keep running.

Each file in exported/ takes no arguments, and returns an operator's value and gradients twice: from
the kernels and from jax.numpy. `python tests/test_exported.py` saves the missing ones; run it with
the oldest supported JAX. Never replace a file once it has been released.
"""

import re
from pathlib import Path

import emulator
import harness
import jax
import pytest
from operator_table import OPERATORS, assert_trees_close, train

FOLDER = Path(__file__).parent / "exported"
SAVED = sorted(FOLDER.glob("*.bin"))
TARGET = r"jax_ops_\w+_v\d+"
TARGETS = re.findall(TARGET, (emulator.ROOT / "cuda" / "targets.h").read_text())


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_saved_program_runs(path):
    assert_trees_close(*load(path).call())


def test_every_target_is_in_a_saved_program():
    found = {name for path in SAVED for name in re.findall(TARGET, load(path).mlir_module())}
    assert found == set(TARGETS)


def save(operator, path):
    operands = jax.device_get(operator.operands())

    def both():
        return [train(operator.using(name))(*operands) for name in ("cuda", "xla")]

    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(
            jax.jit(both), platforms=["cpu", "cuda"], disabled_checks=checks
        )()
    path.write_bytes(exported.serialize())


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No file names in the programs.
    emulator.build()
    harness.use_emulator()
    for name, operator in OPERATORS.items():
        if not (FOLDER / f"{name}.bin").exists():
            save(operator, FOLDER / f"{name}.bin")
