"""Each of Hopper's attention kernels, at the least size that reaches it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import check
from harness import assert_same_bits, kernel_results, random, with_gradients
from test_attention_ranges import test_huge_scores as check_huge_scores
from test_dot_product_attention import check as check_every_option
from test_dot_product_attention import check_splits, coin

import jax_ops

pytestmark = pytest.mark.hopper

WHOLE = {"heads": (1, 1), "window": (None, None), "query_offset": 0}


@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        ("forward_narrow backward_narrow", {"heads": (2, 1), "window": (70, 0)}),
        ("forward backward_narrow", {"size": 128, "window": (64, 64), "dtype": "float16"}),
        ("forward query_grad key_value_grad", {"size": 256, "heads": (3, 1)}),
        ("forward query_grad key_value_grad", {"size": 264, "heads": (1, 1)}),
        ("forward query_grad key_value_grad", {"size": 72, "heads": (1, 1), "window": (150, 0)}),
        ("forward query_grad key_value_grad", {"size": 56, "value_size": 96, "window": (150, 0)}),
        ("forward query_grad key_value_grad", {"size": 192, "value_size": 128, "heads": (2, 1)}),
        ("forward backward_one_pass", {"keys": 1100, "logits_soft_cap": 3.0, **WHOLE}),
        ("forward backward_one_pass", {"keys": 1030, "size": 96, **WHOLE}),
        ("forward backward_one_pass", {"keys": 1030, "window": (None, 0), "query_offset": 700}),
    ],
    ids=str,
)
def test_windows(kernels, case, planned):
    check(200, **case)
    assert planned >= {f"sm90/{name}" for name in kernels.split()}


@pytest.mark.parametrize(
    ("tokens", "heads", "size", "window"),
    [
        (49, (4, 4), 32, (None, None)),
        (20, (4, 2), 64, (None, 0)),
        (128, (2, 2), 128, (None, None)),
        (192, (2, 1), 64, (None, None)),
        (190, (1, 1), 16, (None, 0)),
        (180, (1, 1), 16, (0, None)),
    ],
    ids=str,
)
def test_whole_short_sequences(tokens, heads, size, window, planned):
    check(tokens, batch=5, heads=heads, size=size, window=window)
    assert planned >= {"sm90/forward", "sm90/backward_narrow"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_late_key_that_outgrows_the_rows_maximum(dtype, planned):
    """Each head's jump is of another size: within the slack, past it, and past float32's range."""
    jumps = np.array([3, 5.4, 5.7, 12, 30, 100])
    q, k = np.zeros((1, 70, 6, 8), "f"), np.zeros((1, 200, 6, 8), "f")
    q[..., 0], k[0, 150, :, 0] = 1, jumps
    q, k, v = (jnp.asarray(x, dtype) for x in (q, k, random(0, k.shape)))
    attend = functools.partial(
        jax_ops.dot_product_attention, scale=1.0, return_residual=True, implementation="cuda"
    )
    weights = np.exp(np.float64(k[0, :, :, 0]))
    expected = np.einsum("sh,shd->hd", weights / weights.sum(0), np.float64(v[0]))
    for out, lse in kernel_results(attend, q, k, v):
        assert np.abs(np.float64(out) - expected).max() < 0.02
        assert np.abs(lse - np.log(weights.sum(0))).max() < 1e-4
    assert "sm90/forward" in planned


HOLES = coin(7, (3, 70, 140)) & (np.arange(140) // 64 != 1)
SHARED_TILES = {
    "holes": {"mask": HOLES, "logits_soft_cap": 3.0},
    "documents": {"segment_ids": (np.arange(70)[None] // 25, np.arange(140)[None] // 45 - 1)},
    "refined": {"precision": "highest", "key_ranges": (np.arange(70)[None], np.full((1, 70), 99))},
}


@pytest.mark.parametrize("size", [136, 264], ids=["two-warpgroups", "two-blocks"])
@pytest.mark.parametrize("name", SHARED_TILES)
def test_large_heads_whose_tiles_are_shared(name, size, planned):
    check_every_option(70, 140, batch=1, heads=(3, 1), size=size, **SHARED_TILES[name])
    assert planned >= {"sm90/query_grad", "sm90/key_value_grad"}


@pytest.mark.parametrize("size", [136, 264])
def test_huge_scores_of_large_heads(size, planned):
    check_huge_scores("cuda", "grouped", "bfloat16", size, None)
    assert "sm90/key_value_grad" in planned


def test_a_large_head_in_a_group_that_fills_a_tile(planned):
    check(3, 70, heads=(40, 1), size=264, window=(None, 0), query_offset=50)
    assert planned >= {"sm90/query_grad", "sm90/key_value_grad"}


def test_two_unequal_sections_of_heads(planned):
    check(400, heads=(37, 37), size=8, window=(None, 0), segment_ids=np.arange(400)[None] // 390)
    assert "sm90/key_value_grad" in planned


def test_one_pass_in_both_directions(planned):
    check(1540, heads=(6, 1), size=8, window=(None, 0))
    assert "sm90/backward_one_pass" in planned


def test_one_pass_where_a_section_starts_with_its_last_keys(planned):
    check(1540, heads=(12, 12), size=8, window=(None, 0))
    assert "sm90/backward_one_pass" in planned


def test_one_pass_after_a_halo(planned):
    check(200, 1223, heads=(4, 2), size=72, window=(1023, 0), query_offset=1023)
    assert "sm90/backward_one_pass" in planned


KEY = np.arange(1030)
QUERY = np.arange(150)[:, None] * 7
# Each spreads a few queries over all the keys, so that blocks skip tiles and take uneven turns.
LISTED = {
    "documents": {"segment_ids": (QUERY.T // 400, KEY[None] // 400)},
    "documents-that-return": {"segment_ids": (QUERY.T // 300 % 3 - 1, KEY[None] // 130 % 4 - 1)},
    "falling-ranges": {"key_ranges": (900 - QUERY.T, 1200 - QUERY.T), "logits_soft_cap": 3.0},
    "blocks": {"mask": coin(3, (2, 1, 3, 6)).repeat(50, 2).repeat(200, 3)[..., :1030]},
    "by-head": {"mask": coin(3, (3, 150, 1030)) & (np.abs(KEY - QUERY) > 300)},
}


@pytest.mark.parametrize(("name", "size"), list(zip(LISTED, [64, 128, 80, 128, 64], strict=True)))
def test_one_pass_over_listed_tiles(name, size, planned):
    check_every_option(150, 1030, heads=(3, 1), size=size, **LISTED[name])
    assert planned >= {"sm80/visits", "sm90/backward_one_pass"}


def test_one_pass_past_the_first_words_of_the_list(planned):
    """A tile has visitors among over 32 blocks, and a block passes over 32 tiles at once."""
    query_ids, key_ids = np.full((1, 72), -1), np.arange(4300)[None] // 128 % 16
    query_ids[0, :2], query_ids[0, -1] = (0, 1), 1
    options = {"segment_ids": (query_ids, key_ids), "window": (None, None), "query_offset": 0}
    check(72, 4300, heads=(64, 1), size=8, **options)
    assert "sm80/visits" in planned


def test_a_bias_and_dropout_with_no_ranges(planned):
    options = {"bias": (2, 150, 150), "dropout_rate": 0.25, "local_window_size": (70, 5)}
    check_every_option(150, heads=(2, 1), query_seq_lengths=np.array([150, 70]), **options)
    assert planned >= {"sm90/key_value_grad", "sm90/bias_grad"}


def test_a_mask_a_bias_and_dropout(planned):
    mask = coin(7, (1, 1, 3, 3)).repeat(50, 2).repeat(50, 3)
    options = {"mask": mask, "bias": (2, 150, 150), "dropout_rate": 0.25}
    check_every_option(150, heads=(2, 1), query_seq_lengths=np.array([150, 70]), **options)
    assert planned >= {"sm80/mask_tiles", "sm90/key_value_grad", "sm90/bias_grad"}


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (256, 192, 64, {"bias": (2, 256, 192)}),
        (150, 136, 128, {"bias": (150, 136), "is_causal": True}),
    ],
)
def test_a_bias_that_many_sequences_share(queries, keys, size, options, planned):
    """Its gradient's ring goes round, and the last cluster has one block with no keys."""
    check_every_option(queries, keys, batch=5, heads=(2, 2), size=size, **options)
    assert "sm90/bias_grad" in planned


def test_a_bias_beside_tiles_of_padding(planned):
    options = {"query_seq_lengths": [20, 140, 0], "key_value_seq_lengths": [264, 70, 130]}
    check_every_option(150, 264, batch=3, heads=(1, 1), size=8, bias=(150, 264), **options)
    assert planned >= {"sm80/id_bounds", "sm90/bias_grad"}


def test_blocks_divide_the_sequences_that_share_a_small_bias(planned):
    check_every_option(70, batch=9, heads=(2, 2), size=8, bias=(2, 70, 70))
    check_splits()
    assert "sm90/bias_grad" in planned


@pytest.mark.parametrize("unused", [slice(0, 3), slice(70, 75), slice(300, 400)], ids=str)
def test_tokens_that_a_causal_mask_leaves_out_may_hold_nan(unused, planned):
    """The loader checks only the tiles that no row of its run is sure to see whole."""
    is_used = np.ones((400, 1, 1), bool)
    is_used[unused] = False
    mask = np.tri(400, dtype=bool) & is_used[:, 0] & is_used[:, 0, 0]
    attend = functools.partial(jax_ops.dot_product_attention, mask=mask, implementation="cuda")

    def results(filler):
        arrays = (np.where(is_used, random(i, (400, 1, 8)), filler) for i in range(4))
        *operands, cotangent = (x.astype("float16") for x in arrays)
        return kernel_results(with_gradients(attend), operands, cotangent)

    assert_same_bits(results(np.nan), results(0))
    assert "sm90/key_value_grad" in planned
