"""Padding and the unused part of a cache may hold anything, and change no bit of any result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import visibility
from harness import HAS_GPU, assert_close, assert_same_bits, random, results_on, with_gradients

import jax_ops


def padded(tokens):
    """Padding at the start, alone in the middle, and over whole tiles at the end."""
    ids = np.tile(np.arange(tokens) // 100, (2, 1))
    ids[0, :5] = ids[0, 70] = ids[1, tokens // 2 :] = -1
    return ids


# Queries, keys, query heads, and the options. On Hopper these reach every kernel.
CASES = {
    "narrow-padding": (300, 300, 1, {"window": (64, 9), "segment_ids": padded(300)}),
    "grouped-padding": (150, 150, 7, {"window": (30, 0), "segment_ids": padded(150)}),
    "wide-padding": (300, 300, 2, {"window": (None, None), "segment_ids": padded(300)}),
    "keys-that-no-query-matches": (
        70, 150, 1,
        {
            "window": (None, None), "query_offset": 0,
            "segment_ids": (np.ones((2, 70), int), (padded(150) >= 0).astype(int)),
        },
    ),
    "prefill": (90, 400, 2, {"window": (50, 0), "query_offset": np.array([-20, 150])}),
    "one-pass": (70, 1200, 2, {"window": (1023, 0), "query_offset": np.array([-20, 1050])}),
    "one-pass-padding": (
        70, 1030, 2,
        {
            "window": (None, None), "query_offset": 0,
            "segment_ids": (padded(280)[:, ::4], np.where(padded(1030) < 0, -1, padded(1030) % 2)),
        },
    ),
    "decode": (1, 900, 4, {"window": (600, 0), "query_offset": np.array([3, 850])}),
}  # fmt: skip
FORMS = [("bfloat16", 64, None), ("float32", 16, None)]
if HAS_GPU:
    FORMS += [("float16", 128, None), ("bfloat16", 256, None), ("bfloat16", 128, "highest")]


@pytest.mark.parametrize(("dtype", "size", "precision"), FORMS)
@pytest.mark.parametrize("case", CASES)
def test_unused_rows_have_no_effect(implementation, case, dtype, size, precision):
    queries, keys, heads, options = CASES[case]
    visible = visibility(2, queries, keys, **options)
    sees, is_seen = visible.any(2)[..., None, None], visible.any(1)[..., None, None]
    attend = functools.partial(
        jax_ops.sliding_window_attention,
        **options,
        logits_soft_cap=9.0 if dtype == "float32" else None,
        return_residual=True,
        precision=precision,
        implementation=implementation,
    )

    def arguments(fill):
        def array(seed, used, heads, size=size):
            x = random(seed, (*used.shape[:2], heads, size))
            return np.where(used, x, np.resize(fill, x.shape)).astype(jnp.dtype(dtype))

        operands = array(0, sees, heads), array(1, is_seen, 1), array(2, is_seen, 1)
        return operands, (array(3, sees, heads), array(4, sees, heads, 1)[..., 0])

    def both(stacked):
        """In a loop, since XLA may compile two copies of a function to round differently."""
        results = jax.lax.map(lambda x: with_gradients(attend)(*x), stacked)
        return [[x[i] for x in results] for i in range(2)]

    stacked = jax.tree.map(
        lambda *x: np.stack(x), arguments([0.0]), arguments([np.nan, np.inf, -np.inf])
    )
    for clean, dirty in results_on(implementation, both, stacked):
        assert all(np.isfinite(x).all() and x.any() for x in (clean[0], *clean[2:]))
        assert_same_bits(dirty, clean)


@pytest.mark.parametrize("implementation", [None, "xla", "cuda"])
def test_the_sinks_gradient_passes_over_padding(implementation):
    def attend(x, sinks):
        return jax_ops.sliding_window_attention(
            0 * x, 0 * x, x, sinks=sinks, segment_ids=[0, -1], implementation=implementation
        )

    x = jnp.array([8, np.nan])[:, None, None]
    out, _, sinks_grad = with_gradients(attend)((x, jnp.zeros(1)), x / 8)
    assert_close(out.ravel(), [4, 0])
    assert_close(sinks_grad, [-2])


@pytest.mark.parametrize("implementation", [None, "xla", "cuda"])
def test_known_answer(implementation):
    value = jnp.array([10, 20, np.nan, np.nan])[:, None, None]
    attend = functools.partial(
        jax_ops.sliding_window_attention,
        window=(3, 0),
        query_offset=1,
        implementation=implementation,
    )
    query = jnp.zeros((1, 1, 1))
    out, *gradients = with_gradients(attend)((query, 0 * value, value), query + 1)
    assert_close(out.ravel(), [15])
    assert_close(np.concatenate(gradients).ravel(), [0] * 5 + [0.5, 0.5, 0, 0])
