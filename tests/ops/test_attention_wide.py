"""The portable kernels for wide windows."""

import functools

import jax
import numpy as np
import pytest
from attention_oracle import check
from harness import HAS_GPU, assert_same_bits, crossed, kernel_results, random, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, cpu_mesh
from test_attention_ranges import test_huge_scores as check_huge_scores
from test_dot_product_attention import check as check_general
from test_dot_product_attention import coin

import jax_ops

pytestmark = pytest.mark.portable

KEY, QUERY = np.arange(1030)[None], np.arange(90)[None] * 11
WHOLE = {"window": (None, None), "query_offset": 0}
CASES = {
    "causal": {"window": (None, 0), "query_offset": 930, "heads": (3, 1)},
    "window": {"batch": 2, "window": (1000, 30), "query_offset": np.array([-50, 1990])},
    "options": {"sinks": True, "return_residual": True, "logits_soft_cap": 3.0, **WHOLE},
    "documents": {"segment_ids": (QUERY // 400, KEY // 400), "heads": (7, 1), **WHOLE},
    "padding": {"segment_ids": (QUERY // 300 % 3 - 1, KEY // 130 % 4 - 1), **WHOLE},
    # Whole tiles of one document, which for the first rows is in two parts.
    "long-documents": {
        "segment_ids": (QUERY // 704, np.where(KEY == 900, -1, KEY // 330 == 1)),
        **WHOLE,
    },
}


@crossed(
    {
        "name": list(CASES),
        "size, value_size, dtype": [
            (64, 64, "bfloat16"), (128, 128, "float16"), (24, 40, "float16"), (72, 8, "bfloat16")
        ],
    }
)  # fmt: skip
def test_one_pass(name, size, value_size, dtype, planned):
    check(
        90, 1030, size=size, value_size=value_size, dtype=dtype, **{"heads": (2, 2)} | CASES[name]
    )
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


ROW = np.arange(90)
GENERAL = {
    "dropout": {"dropout_rate": 0.25, "key_value_seq_lengths": np.array([530, 300])},
    "ranges": {"key_ranges": (ROW // 40 * 70, np.array([[300], [400]]) + ROW)},
    "mask": {"mask": coin(7, (2, 3, 90, 530)) | (ROW[:, None] < 40)},
    "blocks": {"mask": (ROW[:, None] // 64 + KEY[:, :530] // 128) % 2 == 0},
    "together": {
        "mask": coin(7, (90, 530)),
        "is_causal": True,
        "query_offset": np.array([440, -20]),
        "segment_ids": (np.tile(ROW // 50, (2, 1)), np.tile(KEY[:, :530] // 200 - 1, (2, 1))),
        "logits_soft_cap": 3.0,
        "learned_sinks": True,
        "dropout_rate": 0.5,
    },
}
# Up to head size 64, a bias has a forward of its own.
GENERAL["together-biased"] = GENERAL["together"] | {"bias": (2, 3, 90, 530)}


@crossed({"name": list(GENERAL), "size, dtype": [(40, "bfloat16"), (128, "float16")]})
def test_the_general_form(name, size, dtype, planned):
    check_general(90, 530, heads=(3, 1), size=size, dtype=dtype, **GENERAL[name])
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


@crossed(
    {
        # Rows of 264 keys are whole pieces of 16 bytes, and are loaded in pairs.
        "keys, shape, bias_type": [
            (264, (3, 150, 264), "bfloat16"), (264, (2, 1, 150, 264), "float16"),
            (264, (150, 264), "float32"), (261, (2, 3, 150, 261), "float16"),
            (261, (3, 1, 261), "float32"), (261, (150, 261), "bfloat16"),
            (264, (3, 150, 1), "bfloat16"),
        ],
        "size, heads, dtype": [(40, (3, 1), "bfloat16"), (128, (3, 3), "float16")],
    }
)  # fmt: skip
def test_a_bias(keys, shape, bias_type, size, heads, dtype, planned):
    options = {"bias": shape, "bias_type": bias_type, "learned_sinks": True}
    check_general(150, keys, heads=heads, size=size, dtype=dtype, **options)
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


def test_a_bias_beside_tiles_of_padding(planned):
    options = {"query_seq_lengths": [20, 140, 0], "key_value_seq_lengths": [264, 70, 130]}
    check_general(150, 264, batch=3, heads=(1, 1), size=8, bias=(150, 264), **options)
    assert planned >= {"sm80/id_bounds", "sm80/bias_grad"}


@pytest.mark.parametrize("size", [8, 72])
def test_a_bias_that_is_large_or_masks(size, planned):
    bias = 2.0 ** np.arange(-1, 1)[:, None, None] * (5000 + KEY[:, :300])
    bias = np.where(coin(7, (90, 300)) & (ROW[:, None] != 3), bias, -np.inf)
    options = {"bias": bias, "bias_type": "float32", "learned_sinks": True}
    check_general(90, 300, batch=1, heads=(2, 1), size=size, dtype="float16", **options)
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


@pytest.mark.parametrize("size", [8, 72])
@pytest.mark.parametrize("has_bias", [False, True])
def test_what_no_range_holds_may_be_nan(has_bias, size, planned):
    start = np.where(ROW < 50, 20, 400)
    end = np.where(ROW % 7 == 3, 0, start + 100)
    sees, is_seen = start < end, np.isin(np.arange(530), [*range(20, 120), *range(400, 500)])
    attend = functools.partial(
        jax_ops.dot_product_attention, key_ranges=(start, end), implementation="cuda"
    )

    def results(filler):
        *arrays, cotangent = (
            np.where(used[:, None, None], random(i, (len(used), 1, size)), filler).astype("float16")
            for i, used in enumerate([sees, is_seen, is_seen, sees])
        )
        is_visible = (start[:, None] <= KEY[:, :530]) & (KEY[:, :530] < end[:, None])
        arrays += [np.where(is_visible, random(5, (90, 530)), filler).astype("float16")] * has_bias
        return kernel_results(with_gradients(attend), arrays, cotangent)

    assert_same_bits(results(np.nan), results(1.0))
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


@pytest.mark.parametrize("size", [128, 256])
def test_huge_scores_in_pairs_of_warps(size, planned):
    check_huge_scores("cuda", "one-pass", "bfloat16", size, None)
    assert planned & {"sm80/backward_one_pass", "sm80/key_value_grad_in_pairs"}


def test_a_whole_causal_sequence_in_a_packed_array(planned):
    check(1030, heads=(1, 1), size=8, packed=True, window=(None, 0))
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


@crossed(
    {"name": list(CASES), "size, value_size, dtype": [(256, 256, "bfloat16"), (24, 136, "float16")]}
)
def test_larger_heads(name, size, value_size, dtype, planned):
    check(
        90, 1030, size=size, value_size=value_size, dtype=dtype, **CASES[name] | {"heads": (1, 1)}
    )
    assert planned >= {
        f"sm80/{x}" for x in ("forward_wide", "query_grad_in_pairs", "key_value_grad_in_pairs")
    }


@pytest.mark.parametrize("wanted", [(0,), (2,)], ids=str)
def test_larger_heads_with_only_some_gradients(wanted):
    operands = [random(i, (n, 1, 136), "bfloat16") for i, n in enumerate([70, 520, 520])]

    def loss(*qkv):
        return jax_ops.dot_product_attention(*qkv, implementation="cuda").sum()

    def both(*qkv):
        every = jax.grad(loss, (0, 1, 2))(*qkv)
        return jax.grad(loss, wanted)(*qkv), [every[i] for i in wanted]

    for some, of_every in kernel_results(both, *operands):
        assert_same_bits(some, of_every)


@pytest.mark.skipif(HAS_GPU, reason="needs several devices, which the emulator has")
def test_devices_that_divide_the_heads_each_list_their_visits(planned):
    operands = [random(i, (1, n, 2, 8), "bfloat16") for i, n in enumerate([90, 1030, 1030])]

    def loss(*qkv):
        return jax_ops.sliding_window_attention(
            *qkv, segment_ids=CASES["documents"]["segment_ids"], **WHOLE, implementation="cuda"
        ).sum()

    step = jax.jit(jax.grad(loss, (0, 1, 2)))
    placed = jax.device_put(
        operands, NamedSharding(cpu_mesh(AxisType.Auto, x=2), P(None, None, "x"))
    )
    compiled = step.lower(*placed).compile()
    assert "sm80/visits" in planned and not collectives(compiled.as_text())
    assert_same_bits(compiled(*placed), step(*operands))
