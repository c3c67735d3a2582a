"""Attention at sizes where every block takes many tiles, and its rings wrap around.

A dense float64 oracle would take too long here, so float32 XLA on the GPU stands in for it.
"""

import functools

import jax
import numpy as np
import pytest
from attention_oracle import check as check_densely
from harness import (
    HAS_GPU,
    IS_HOPPER,
    assert_same_bits,
    errors,
    kernel_results,
    kernels_launched,
    random,
    with_gradients,
)
from test_dot_product_attention import check as check_every_option

import jax_ops

pytestmark = pytest.mark.skipif(
    f"not ({HAS_GPU} or config.getoption('hopper'))", reason="slow on the emulator"
)

# Only XLA's answer matters here, not its speed, so it need not compile many variants of a product.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def check(batch, tokens, heads, kv_heads, size, kernel=None, **options):
    q, cotangent = (random(seed, (batch, tokens, heads, size), "bfloat16") for seed in (0, 1))
    operands = [q, *(random(seed, (batch, tokens, kv_heads, size), "bfloat16") for seed in (2, 3))]

    def function(**rest):
        return with_gradients(
            functools.partial(jax_ops.sliding_window_attention, **options, **rest)
        )

    if kernel and IS_HOPPER:
        assert kernel in kernels_launched(function(implementation="cuda"), operands, cotangent)
    plain = jax.jit(function(implementation="xla", precision="highest"), compiler_options=UNTUNED)
    expected = jax.device_get(plain([x.astype(np.float32) for x in operands], cotangent))
    yardsticks = plain(operands, cotangent)
    for outputs in kernel_results(function(implementation="cuda"), operands, cotangent):
        for got, yardstick, want in zip(outputs, yardsticks, expected, strict=True):
            step = errors(np.zeros_like(want), want) * 2**-7
            assert (errors(got, want) <= 2 * errors(yardstick, want) + step).all()


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "window"),
    [
        (24, 24, (128, 0)),
        (16, 2, (127, 0)),
        (14, 2, (300, 70)),
        (12, 6, (None, 0)),
        (54, 9, (None, 0)),
        (21, 3, (900, 500)),
        (11, 11, (1023, 0)),
        (32, 8, (0, 1500)),  # The first keys meet the fewest rows, as in a halo.
    ],
)
def test_long_runs(heads, kv_heads, window, size):
    check(2, 2500, heads, kv_heads, size, window=window)


def test_a_prime_number_of_heads_in_several_sections():
    check(97, 700, 2, 1, 128, window=(None, 0))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("left", [300, None])
@pytest.mark.parametrize(("size", "value_size"), [(72, 80), (96, 96), (192, 128), (136, 8)])
def test_heads_that_end_inside_a_panel(size, value_size, left, dtype):
    options = {"size": size, "value_size": value_size, "window": (left, 0), "dtype": dtype}
    check_densely(1100, heads=(3, 1), sinks=True, **options)


@pytest.mark.parametrize("size", [64, 96, 128, 256, 512])
@pytest.mark.parametrize("heads", [12, 4])
@pytest.mark.parametrize("order", ["packed", "shuffled"])
def test_skipping_other_documents(order, heads, size):
    """So few keys with a group take Hopper's one pass, and without one its two."""
    rng = np.random.default_rng(0)
    ids = np.cumsum(rng.random((2, 3000)) < 1 / 400, axis=1)
    if order == "shuffled":  # Documents that come back, and padding in the middle.
        ids = rng.integers(-1, 3, 100)[ids]
    check(2, 3000, heads, 4, size, window=(2000, 900), segment_ids=ids)


# Windows of 1,024 keys take the one-pass backward, as test_faults.py confirms.
@pytest.mark.parametrize("size", [40, 128])
@pytest.mark.parametrize(
    "case",
    [
        {"queries": 1100, "heads": (2, 2), "packed": True, "dtype": "float16"},
        {"queries": 1153, "sinks": True, "return_residual": True, "logits_soft_cap": 3.0},
        {"queries": 9, "keys": 1500, "heads": (64, 1), "query_offset": 1200, "value_size": 24},
        {"queries": 300, "keys": 1400, "batch": 3, "query_offset": np.array([-250, 700, 2300])},
        {"queries": 200, "keys": 1030, "heads": (6, 2), "window": (None, None), "query_offset": 0},
    ],
    ids=["packed", "options", "group-of-64", "unseen-rows-and-keys", "unbounded"],
)
def test_one_pass_backward(case, size):
    check_densely(**{"size": size, "heads": (2, 1), "window": (1023, 0)} | case)


def test_one_pass_backward_where_every_score_is_very_negative():
    """A key past the end has the score 0, whose weight would overflow and reach dQ."""
    q, k = (np.full((1, 1030, 1, 64), sign * 5.0, "float16") for sign in (1, -1))
    attend = functools.partial(jax_ops.sliding_window_attention, window=(None, None))
    for outputs in kernel_results(
        with_gradients(functools.partial(attend, implementation="cuda")), [q, k, q], q
    ):
        assert all(np.isfinite(x).all() for x in outputs)


def test_one_pass_backward_without_the_values_gradient():
    operands = [random(seed, (1, 1600, 2, 128), "bfloat16") for seed in range(3)]

    def loss(*qkv):
        return jax_ops.sliding_window_attention(*qkv, window=(None, 0), implementation="cuda").sum()

    assert_same_bits(jax.grad(loss, (0, 1))(*operands), jax.grad(loss, (0, 1, 2))(*operands)[:2])


DOCUMENTS = np.where(np.arange(1345) % 450 < 440, np.arange(1345) // 300, -1)
# Batch, tokens, heads, key heads and head size; and the options.
ONE_SWEEP = {
    "two-sided-64": ((3, 1345, 12, 12, 64), {"window": (64, 64)}),
    "two-sided-128": ((3, 1345, 12, 12, 128), {"window": (64, 64)}),
    "ahead": ((3, 1345, 5, 5, 96), {"window": (0, 128)}),
    "two-keys": ((3, 1345, 6, 3, 128), {"window": (1, 0)}),
    "group-of-4": ((4, 1345, 16, 4, 128), {"window": (64, 0)}),
    "group-of-7": ((4, 1345, 28, 4, 40), {"window": (100, 20)}),
    "group-of-64": ((14, 1345, 64, 1, 8), {"window": (128, 0)}),
    "more-heads-than-blocks": ((1, 300, 150, 150, 64), {}),
    "keys-retire-a-step-apart": ((90, 161, 33, 1, 16), {"window": (32, 1)}),
    "documents-64": ((4, 1345, 32, 4, 64), {"window": (127, 0), "segment_ids": DOCUMENTS}),
    "documents-128": ((3, 1345, 4, 4, 128), {"segment_ids": DOCUMENTS}),
}


@pytest.mark.parametrize("name", ONE_SWEEP)
def test_narrow_backward(name):
    sizes, options = ONE_SWEEP[name]
    check(*sizes, kernel="NarrowBackward", **options)


@pytest.mark.parametrize("size", [64, 128])
def test_narrow_backward_with_every_option(size):
    options = {"sinks": True, "return_residual": True, "logits_soft_cap": 3.0, "dtype": "float16"}
    ids = DOCUMENTS[None, :700]
    check_densely(700, heads=(2, 2), size=size, value_size=24, segment_ids=ids, **options)


@pytest.mark.parametrize("wanted", [(1,), (2,), (0, 2), (1, 2)], ids=str)
def test_narrow_backward_with_only_some_gradients(wanted):
    operands = [random(seed, (2, 700, 2, 64), "bfloat16") for seed in range(3)]

    def loss(*qkv):
        return jax_ops.sliding_window_attention(*qkv, implementation="cuda").sum()

    every = jax.grad(loss, (0, 1, 2))(*operands)
    assert_same_bits(jax.grad(loss, wanted)(*operands), [every[i] for i in wanted])


POSITION = np.arange(1304)
IS_CAUSAL = POSITION[:, None] >= POSITION
BLOCKS = (random(8, (2, 1, 7, 7)) > 0).repeat(200, 2).repeat(200, 3)[..., :1304, :1304]
LONG_MASKS = {
    "causal": IS_CAUSAL,
    "first-keys-and-a-window": IS_CAUSAL & ((POSITION < 4) | (POSITION[:, None] - POSITION < 300)),
    "blocks": BLOCKS,
}


@pytest.mark.parametrize(
    ("size", "heads"), [(64, (7, 1)), (128, (2, 2)), (256, (2, 1)), (328, (3, 1))]
)
@pytest.mark.parametrize("name", LONG_MASKS)
def test_masks_that_hide_whole_tiles(name, size, heads):
    check_every_option(1304, heads=heads, size=size, mask=LONG_MASKS[name])


@pytest.mark.parametrize(("size", "heads"), [(64, (3, 1)), (128, (2, 2))])
@pytest.mark.parametrize("bias_type", ["bfloat16", "float16", "float32"])
def test_a_bias_that_is_copied_ahead_of_skipped_tiles(bias_type, size, heads):
    options = {"bias": (heads[0], 1304, 1304), "bias_type": bias_type, "mask": BLOCKS}
    check_every_option(1304, heads=heads, size=size, **options)


def test_more_padded_runs_than_blocks():
    lengths = np.random.default_rng(0).integers(0, 321, 24)
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "dropout_rate": 0.25}
    check_every_option(320, batch=24, heads=(8, 8), size=16, bias=(8, 320, 320), **options)


@pytest.mark.parametrize(("size", "heads"), [(264, (7, 1)), (512, (2, 2))])
def test_heads_that_two_blocks_share(size, heads):
    check(3, 2100, *heads, size, kernel="Pipeline", window=(None, 0), logits_soft_cap=9.0)


@pytest.mark.parametrize("size", [256, 512])
def test_large_heads_repeat_under_load(size):
    """Busy tensor cores delay a warp's reads of its inbox, which must not be refilled early."""
    q, cotangent = (random(seed, (4096, 8, size), "bfloat16") for seed in (0, 1))
    k, v = (random(seed, (4096, 2, size), "bfloat16") for seed in (2, 3))
    attend = functools.partial(jax_ops.dot_product_attention, is_causal=True, implementation="cuda")
    step, arguments = jax.jit(with_gradients(attend)), jax.device_put(([q, k, v], cotangent))
    first = jax.device_get(step(*arguments))
    for _ in range(10):
        assert_same_bits(step(*arguments), first)
