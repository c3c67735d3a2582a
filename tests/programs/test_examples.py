"""Each example at a small size. Some of the tests download GPT-2 or SmolLM2."""

import json
import os
import re
from pathlib import Path

import distil_gpt2
import finetune_smollm2
import jax
import mlp_ensemble
import numpy as np
import pytest
import register_mri
from harness import HAS_GPU, random
from huggingface_hub import hf_hub_download

import jax_ops

ATTENTION = {"attention_forward", "attention_backward"}
KERNELS = {
    distil_gpt2: {*ATTENTION, "distillation"},
    finetune_smollm2: {*ATTENTION, "cross_entropy"},
    mlp_ensemble: {"batch_fc_backward", "ensemble_small"},
    register_mri: {"avg_pool3d_forward", "avg_pool3d_backward"},
}


@pytest.fixture
def run(tmp_path):
    """Runs an example, and checks its plot and the kernels in the steps that it compiled."""

    def run(example, arguments):
        result = example.main([*arguments.split(), "--plot", str(tmp_path / "plot.png")])
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        steps = "".join(path.read_text() for path in tmp_path.glob("*jit_step_compile.mlir"))
        assert "func.func" in steps
        kernels = set(re.findall(r"custom_call @jax_ops_(\w+)_v\d", steps))
        assert kernels == (KERNELS[example] if HAS_GPU else set())
        return result

    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield run
    jax.config.update("jax_dump_ir_to", "")


def test_registration_finds_the_shift(run):
    np.testing.assert_allclose(run(register_mri, "--steps 80"), register_mri.TRUE_SHIFT, atol=0.05)


def test_the_mixture_beats_the_average_group_on_held_out_rows(run):
    losses = run(mlp_ensemble, "--steps 60")
    assert losses.pop("mixture") < min(0.2, np.mean(list(losses.values())))


def test_a_student_learns_from_a_random_teacher(run):
    arguments = "--random --steps 30 --batch 4 --tokens 64 --window 8 --learning-rate 1e-3"
    losses = run(distil_gpt2, arguments)
    assert np.mean(losses[-5:]) < 0.6 * losses[0]


def recorded(name):
    """Transformers' results for a model, which is downloaded."""
    record = json.loads(Path(__file__).with_name(f"{name}_logits.json").read_text())
    try:
        hf_hub_download(record["model"], "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{record['model']} cannot be had: {error}")
    return record


@pytest.fixture
def gpt2():
    return recorded("gpt2")


@pytest.fixture
def smollm2():
    return recorded("smollm2")


def test_gpt2_with_no_window_gives_the_logits_of_transformers(gpt2):
    weights, tokens = distil_gpt2.load_pretrained(gpt2["model"], gpt2["text"])
    assert tokens.tolist() == gpt2["tokens"]
    with jax.enable_x64():
        weights = {name: x.astype(np.float64) for name, x in weights.items()}
        hidden, head = jax.device_get(distil_gpt2.Gpt2(weights, None, "float64")(tokens))
    logits = hidden[gpt2["positions"]] @ head[:, gpt2["classes"]]
    np.testing.assert_allclose(logits, gpt2["logits"], rtol=0, atol=1e-8)


@pytest.fixture
def optimised():
    """Adam over a real model takes longer to run than to compile."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def test_a_student_learns_from_gpt2(gpt2, optimised, run):
    losses = run(distil_gpt2, "--steps 8 --batch 1 --tokens 64 --window 8")
    assert np.mean(losses[-3:]) < 0.6 * losses[0]


def causal_logits(config, weights, tokens):
    def attend(_, cache, *qkv):
        return jax_ops.dot_product_attention(*qkv, is_causal=True), cache

    positions = np.arange(len(tokens))
    hidden, head, _ = finetune_smollm2.forward(
        config, weights, np.array([tokens]), positions[None], attend, []
    )
    return np.float32(hidden[0]) @ np.float32(head)


def test_smollm2_gives_the_logits_of_transformers(smollm2, optimised):
    config, weights, tokenizer = finetune_smollm2.load_pretrained(smollm2["model"])
    assert list(tokenizer.encode(smollm2["text"]).ids) == smollm2["tokens"]
    logits = causal_logits(config, weights, smollm2["tokens"])[smollm2["positions"]]
    tolerance = 1 if HAS_GPU else 2e-3  # There it runs in bfloat16.
    np.testing.assert_allclose(logits[:, smollm2["classes"]], smollm2["logits"], 0, tolerance)


def test_smollm2_learns_its_answers(smollm2, optimised, run):
    arguments = "--conversations 2 --steps 5 --batch 1 --tokens 72 --sample-tokens 6"
    losses, before, after = run(finetune_smollm2, arguments)
    assert losses[-1] < 0.2 * losses[0]
    for (_, answer), old, new in zip(
        finetune_smollm2.make_conversations(), before, after, strict=False
    ):
        assert len(new) > 15 and answer.startswith(new) and not answer.startswith(old)


def test_packing_and_paging_change_nothing_in_a_small_model():
    config = finetune_smollm2.Config(32, 2, 2, 1, 1e-5, 100.0, 0)
    sizes = {"self_attn.q": 32, "self_attn.k": 16, "self_attn.v": 16, "self_attn.o": 32}
    sizes |= {f"mlp.{name}": 32 for name in ("gate", "up", "down")}
    layers = {
        f"{x}_proj": random(i, (2, n, 32), scale=0.3) for i, (x, n) in enumerate(sizes.items())
    }
    layers |= {f"{x}_layernorm": np.ones((2, 32), "f") for x in ("input", "post_attention")}
    weights = {"embedding": random(9, (40, 32), scale=0.3), "layers": layers, "norm": random(8, 32)}
    weights, prompts = jax.device_put(weights), [[*range(3, 20)], [7, 1]]

    padded, lengths = np.array([prompts[0], [0] * 15 + prompts[1]]), np.array([17, 2])
    answers = finetune_smollm2.generate(config, weights, padded, lengths, 18).tolist()
    conversations, losses = list(zip(prompts, answers, strict=True)), []
    for prompt, answer in conversations:
        logits = causal_logits(config, weights, prompt + answer)[len(prompt) - 1 : -1]
        log_probs = jax.nn.log_softmax(logits)
        losses += list(-log_probs[np.arange(18), np.array(answer)])
        np.testing.assert_allclose(losses[-18:], -log_probs.max(-1), atol=0.2 if HAS_GPU else 1e-4)

    row = finetune_smollm2.pack(conversations, np.random.default_rng(0), 64)
    packed = finetune_smollm2.loss_of(config, weights, row[None])
    np.testing.assert_allclose(packed, np.mean(losses), rtol=0.02 if HAS_GPU else 1e-4)
