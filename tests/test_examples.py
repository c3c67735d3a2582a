"""Each example at a small size. Those on GPT-2's own weights also need Transformers and PyTorch."""

import distil_gpt2
import jax
import mlp_ensemble
import numpy as np
import pytest
import register_mri
from huggingface_hub import hf_hub_download

GPT2 = "openai-community/gpt2"


@pytest.fixture
def run(tmp_path):
    def run(example, arguments):
        result = example.main([*arguments.split(), "--plot", str(tmp_path / "plot.png")])
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return result

    return run


def test_registration_finds_the_shift(run):
    np.testing.assert_allclose(run(register_mri, "--steps 80"), register_mri.TRUE_SHIFT, atol=0.05)


def test_the_mixture_beats_the_average_group_on_held_out_rows(run):
    losses = run(mlp_ensemble, "--steps 60")
    assert losses.pop("mixture") < min(0.2, np.mean(list(losses.values())))


def test_a_student_learns_from_a_random_teacher(run):
    arguments = "--random --steps 30 --batch 4 --tokens 64 --window 8 --learning-rate 1e-3"
    losses = run(distil_gpt2, arguments)
    assert np.mean(losses[-5:]) < 0.6 * losses[0]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    module = pytest.importorskip("transformers")
    try:
        hf_hub_download(GPT2, "model.safetensors")
    except OSError as error:
        pytest.skip(f"GPT-2's weights cannot be had: {error}")
    return module


def test_gpt2_with_no_window_gives_the_logits_of_transformers(transformers):
    import torch

    weights, tokens = distil_gpt2.load_pretrained(GPT2, "A window is a pair of integers. " * 9)
    # In float64: at some tokens, two float32 implementations differ by 0.003.
    with jax.enable_x64():
        weights = {name: x.astype(np.float64) for name, x in weights.items()}
        hidden, head = distil_gpt2.Gpt2(weights, None, "float64")(tokens[None])
        logits = np.asarray(hidden @ head)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(GPT2).double()
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens[None]))
    np.testing.assert_allclose(logits, expected.logits.numpy(), rtol=0, atol=1e-8)


def test_a_student_learns_from_gpt2(transformers, run):
    losses = run(distil_gpt2, "--steps 12 --batch 1 --tokens 96 --window 16")
    assert np.mean(losses[-3:]) < 0.6 * losses[0]
