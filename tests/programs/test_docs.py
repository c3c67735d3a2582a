"""Each Python example in the docs runs, and gives what the text around it says."""

import functools
import re

import jax
import numpy as np
import pytest
from emulator import ROOT

import jax_ops

EXAMPLES = {
    f"{page.relative_to(ROOT)}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def assert_near(actual, expected):
    actual, expected = np.float32(actual), np.float32(expected)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def check_readme(q, k, v, teacher_logits, value, gradients, **_):
    def dense(*qkv):
        out = jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(127, 0))
        student, teacher = out.reshape(teacher_logits.shape), teacher_logits.astype("float32")
        log_q, log_p = jax.nn.log_softmax(student / 2), jax.nn.log_softmax(teacher / 2)
        return 4 * (jax.numpy.exp(log_p) * (log_p - log_q)).sum(-1).mean()

    expected = jax.jit(jax.value_and_grad(dense, (0, 1, 2)))(*map(np.float32, (q, k, v)))
    jax.tree.map(assert_near, (value, gradients), expected)


def check_options(q, k, v, lengths, slopes, **got):
    dense = functools.partial(jax.nn.dot_product_attention, *map(np.float32, (q, k, v)))
    t, s = np.ogrid[:128, :128]
    assert_near(got["padded"], dense(query_seq_lengths=lengths, key_value_seq_lengths=lengths))
    assert_near(got["documents"], dense(mask=(s <= t) & (s // 50 == t // 50)))
    assert_near(got["prefix_lm"], dense(mask=(s <= t) | (s < 20)))
    assert_near(got["masked"], dense(mask=(t - s) % 4 == 0))
    assert_near(got["alibi"], dense(bias=slopes[:, None, None] * (s - t), is_causal=True))
    assert 0.2 < np.linalg.norm(got["dropped"] - dense()) / np.linalg.norm(dense()) < 0.5


def check_flax(layer, y, **_):
    """All tokens are alike, so each attends to values that equal its own."""
    assert_near(y, layer.out(layer.value(np.ones((2, 300, 256), np.float32))))


def check_generation(model, prompts, lengths, tokens, **_):
    """Each token is the likeliest one after a plain causal pass over all before it."""
    for prompt, length, new in zip(prompts, lengths, tokens.T, strict=True):
        sequence = np.append(prompt[:length], new[:-1])
        x = model["tokens"][sequence] + model["positions"][: len(sequence)]
        q, k, v = (np.einsum("td,dnh->tnh", x, model[name]) for name in "qkv")
        out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        logits = (out.reshape(len(x), -1) @ model["head"])[length - 1 :]
        assert len(set(new.tolist())) > 3
        np.testing.assert_allclose(logits[np.arange(len(new)), new], logits.max(-1), atol=0.1)


def check_policy(policy, **_):
    def loss(x):
        return (jax_ops.sliding_window_attention(x, x, x) ** 2).sum()

    step = jax.make_jaxpr(jax.grad(jax.checkpoint(loss, policy=policy)))(np.ones((4, 1, 8), "f"))
    assert str(step).count("jax_ops_attention_forward") == 1


def check_explain(report, **_):
    shown = re.findall(r"^batch_fc\(.*", (ROOT / "docs/operators.md").read_text(), re.MULTILINE)
    assert report.splitlines() == shown


def check_jacobian(jacobian, **_):
    assert_near(jacobian, [[1 / 4, 0, 0], [0, 1 / 8, 1 / 8]])


def check_layers(x, weight, hidden, **_):
    assert hidden.dtype == x.dtype
    assert_near(hidden, np.tanh(np.float32(x) @ np.asarray(weight)))


def check_pooling(images, smoothed, coarse, **_):
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    assert_near(
        smoothed, np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).mean((4, 5))
    )
    assert_near(coarse, np.reshape(images, (8, 7, 4, 7, 4, 16)).mean((2, 4)))


def check_ensemble(means, mixture, **_):
    assert_near(means, [0.5, 0, 0.731])
    assert_near(mixture, 0.2 * 0.5 + 0.5 * 0.731)


def check_losses(hidden, embedding, labels, teacher_logits, **got):
    logits = np.float32(hidden) @ np.float32(embedding).T
    log_q, soft_q, soft_p = map(
        jax.nn.log_softmax, (logits, logits / 2, np.float32(teacher_logits) / 2)
    )
    chosen = np.take_along_axis(log_q, labels[..., None], -1)[..., 0]
    assert_near(got["log_probs"], chosen)
    assert_near(got["entropy"], -(np.exp(log_q) * log_q).sum(-1))
    assert_near(got["pretraining"], -chosen.mean())
    assert_near(got["finetuning"], -chosen[:, 20:].mean())
    assert_near(got["dense"], 4 * (np.exp(soft_p) * (soft_p - soft_q)).sum(-1).mean())
    assert 0 < got["sparse"] < got["dense"]  # Joining outcomes can only lower a divergence.


def check_sharding(q, head, labels, volume, out, loss, pooled, **_):
    assert len(out.sharding.device_set) == jax.device_count()
    dense = jax.nn.dot_product_attention(q, q, q, is_causal=True, local_window_size=(15, 0))
    assert_near(out, dense)
    assert_near(loss, jax_ops.reference.cross_entropy(dense.reshape(1, 256, 32) @ head, labels))
    assert_near(pooled, jax_ops.reference.avg_pool3d(volume, 3, 2, 1))


CHECKS = {
    "docs/sharding.md-0": check_sharding,
    "docs/operators/losses.md-0": check_losses,
    "docs/operators/batch_fc.md-0": check_layers,
    "docs/operators/pooling.md-0": check_pooling,
    "docs/operators/ensemble.md-0": check_ensemble,
    "docs/operators.md-0": check_explain,
    "docs/operators.md-1": check_jacobian,
    "README.md-0": check_readme,
    "docs/operators/attention.md-0": check_options,
    "docs/operators/attention.md-1": check_flax,
    "docs/operators/decoding.md-0": check_generation,
    "docs/transforms.md-0": check_policy,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, request):
    if CHECKS[name] is check_explain:
        request.getfixturevalue("on_a_gpu")
    names = {}
    exec(EXAMPLES[name], names)
    CHECKS[name](**names)
