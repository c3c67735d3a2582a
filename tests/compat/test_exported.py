"""Programs saved with jax.export must keep running. save_programs.py describes them."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import HAS_GPU, TARGETS
from jax.sharding import Mesh, NamedSharding, PartitionSpec

FOLDER = Path(__file__).parent / "exported"
SAVED = sorted(FOLDER.glob("*.bin"))


# Every buffer of the first release, whose targets all end in _v1.
_ATTENTION = "query key value qkv sinks query_ids key_ids query_offset id_bounds out lse"
_ENSEMBLE = "logits lengths weights cotangent means total logits_grad"
RELEASED = {
    "attention_forward": f"{_ATTENTION} split_out split_lse",
    "attention_backward": f"{_ATTENTION} out_grad lse_grad delta tile_records qkv_grad query_grad "
    "key_grad value_grad",
    "avg_pool3d_forward": "x y split_sums",
    "avg_pool3d_backward": "y_grad x_grad",
    "batch_fc_forward": "x weight bias y",
    "batch_fc_backward": "x weight bias y_grad x_grad weight_grad bias_grad partials inner_grad",
    "distillation": "student teacher temperature hard_weight weights labels cotangent soft hard "
    "records student_grad teacher_grad unit_student_grad unit_teacher_grad",
    "ensemble_small": f"{_ENSEMBLE} offsets means_grad weights_grad",
    "ensemble_stream": f"{_ENSEMBLE} unit_logits_grad group_lengths tile_starts tile_heads",
    "kl_div": "log_predictions targets cotangent sums prediction_grad target_grad "
    "unit_prediction_grad unit_target_grad",
}
TOLERANCES = {"float32": 2e-5, "float16": 2**-9, "bfloat16": 2**-6}


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_saved_program_runs(path):
    program = load(path)
    if program.nr_devices > 1 and HAS_GPU:
        pytest.skip("needs several devices, which the emulator has")
    everywhere = NamedSharding(Mesh(jax.devices()[: program.nr_devices], "x"), PartitionSpec())
    actual, expected = map(jax.tree.leaves, jax.jit(program.call, out_shardings=everywhere)())
    tolerance = max(TOLERANCES[x.dtype.name] for x in actual)
    for got, want in zip(actual, expected, strict=True):
        allowed = tolerance * np.abs(want).max()
        assert allowed > 0
        np.testing.assert_allclose(np.asarray(got, np.float32), want, 0, allowed, equal_nan=False)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "name",
    [
        *["attention-tile-records-64", "attention-tile-records-128", "attention-visits"],
        *["attention-narrow-documents", "attention-wide-documents"],
        *["batch_fc-panels", "linear_cross_entropy", "linear_cross_entropy-gradient"],
        *["attention-odd-seeds", "linear_cross_entropy-tail"],
    ],
)
def test_a_saved_program_runs_on_hopper(name):
    """These reach kernels and workspace that other GPUs pass over."""
    test_a_saved_program_runs(FOLDER / f"{name}.bin")


def test_programs_for_two_devices_hold_the_divided_form():
    for name, axes in {"attention": "k", "avg_pool3d": "c", "batch_fc": "s", "classes": ""}.items():
        program = load(FOLDER / f"two-devices-{name}.bin")
        assert program.nr_devices == 2 and f'hoisted_axes = "{axes}"' in program.mlir_module()


def test_every_target_and_released_buffer_is_in_a_saved_program():
    found = {}
    for path in SAVED:
        for target, call in re.findall(r"custom_call @(jax_ops_\w+)(.*)", load(path).mlir_module()):
            names = re.findall(r'\b(?:operands|results) = "([\w ]*)"', call)
            found.setdefault(target, set()).update(" ".join(names).split())
    assert set(found) == set(TARGETS)
    for name, buffers in RELEASED.items():
        assert found[f"jax_ops_{name}_v1"] >= set(buffers.split())
