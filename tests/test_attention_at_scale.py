"""Attention at sizes where every block takes many tiles, and its rings wrap around.

A dense float64 oracle would take too long here, so float32 XLA on the GPU stands in for it.
"""

import functools

import jax
import numpy as np
import pytest
from harness import HAS_GPU, errors, kernel_results, random, with_gradients

import jax_ops

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="too large for the emulator")


def check(batch, tokens, heads, kv_heads, size, **options):
    q, cotangent = (random(seed, (batch, tokens, heads, size), "bfloat16") for seed in (0, 1))
    operands = [q, *(random(seed, (batch, tokens, kv_heads, size), "bfloat16") for seed in (2, 3))]

    def function(**rest):
        return with_gradients(
            functools.partial(jax_ops.sliding_window_attention, **options, **rest)
        )

    plain = jax.jit(function(implementation="xla", precision="highest"))
    expected = jax.device_get(plain([x.astype(np.float32) for x in operands], cotangent))
    yardsticks = plain(operands, cotangent)
    for outputs in kernel_results(function(implementation="cuda"), operands, cotangent):
        for got, yardstick, want in zip(outputs, yardsticks, expected, strict=True):
            step = errors(np.zeros_like(want), want) * 2**-7
            assert (errors(got, want) <= 2 * errors(yardstick, want) + step).all()


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "window"),
    [(24, 24, (128, 0)), (16, 2, (127, 0)), (14, 2, (300, 70)), (12, 6, (None, 0))],
)
def test_long_runs(heads, kv_heads, window, size):
    check(2, 2500, heads, kv_heads, size, window=window)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("order", ["packed", "shuffled"])
def test_skipping_other_documents(order, size):
    rng = np.random.default_rng(0)
    ids = np.cumsum(rng.random((2, 3000)) < 1 / 400, axis=1)
    if order == "shuffled":  # Documents that come back, and padding in the middle.
        ids = rng.integers(-1, 3, 100)[ids]
    check(2, 3000, 12, 4, size, window=(2000, 900), segment_ids=ids)
