"""Attention under the accuracy rule."""

import functools

import numpy as np
import pytest
from attention_oracle import check
from harness import crossed

import jax_ops

TYPES = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "tf32": {"dtype": "float32"},
    "float32": {"dtype": "float32", "precision": "highest"},
}


def documents(batch, tokens, padding=0):
    """Ids of packed documents of random lengths, with padding at the end."""
    ids = np.cumsum(np.random.default_rng(7).random((batch, tokens)) < 0.02, axis=1)
    ids[:, tokens - padding :] = -1
    return ids


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("kind", TYPES)
def test_types_and_head_sizes(kind, size):
    check(150, heads=(2, 1), size=size, window=(70, 0), **TYPES[kind])


@pytest.mark.parametrize(
    "window",
    [
        (128, 0),
        (127, 0),
        (64, 64),
        (1, 0),
        (0, 3),
        (17, 40),
        (300, 0),
        (None, 0),
        (5, None),
        (None, None),
    ],
    ids=str,
)
def test_windows(window):
    check(421, batch=2, heads=(1, 1), window=window)


@pytest.mark.parametrize("tokens", [2, 15, 16, 17, 63, 64, 65, 129, 1000])
def test_any_length(tokens):
    check(tokens, batch=3 if tokens < 200 else 1)


@pytest.mark.parametrize("heads", [(4, 2), (6, 2), (8, 1), (7, 1), (80, 1)], ids=str)
def test_grouped_heads(heads):
    check(90 if heads[0] < 10 else 20, batch=2, heads=heads, window=(33, 2))


@crossed(
    {
        "size, value_size": [(1, 1), (8, 8), (20, 7), (80, 80), (96, 32), (64, 136), (192, 128)],
        "dtype": ["bfloat16", "float32"],
    }
)
def test_every_head_size(dtype, size, value_size):
    check(70, size=size, value_size=value_size, dtype=dtype, window=(20, 5))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_scales(scale):
    check(100, scale=scale, window=(30, 0))


@pytest.mark.parametrize("kind", TYPES)
def test_soft_cap(kind):
    check(100, logits_soft_cap=3.0, spread=2.0, window=(60, 3), **TYPES[kind])


@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
def test_sinks_and_residual(kind):
    check(
        100, batch=2, heads=(24, 8), sinks=True, return_residual=True, window=(9, 0), **TYPES[kind]
    )


@pytest.mark.parametrize("window", [(128, 0), (None, None)], ids=str)
def test_packed_documents_with_padding(window):
    check(
        300,
        batch=2,
        heads=(2, 1),
        window=window,
        segment_ids=documents(2, 300, 23),
        return_residual=True,
    )


@crossed(
    {
        "offset": [0, 100, 170, -20, 250, [3, 160], [-(2**31), 2**31 - 1]],
        "window": [(50, 0), (None, 0)],
    }
)
def test_query_offset(window, offset):
    check(90, 260, batch=2, heads=(2, 1), window=window, query_offset=np.asarray(offset))


def test_more_queries_than_keys():
    check(300, 40, window=(100, 20), query_offset=-130)


@pytest.mark.parametrize("kind", ["bfloat16", "tf32"])
@pytest.mark.parametrize(
    ("queries", "window"), [(1, (127, 0)), (1, (None, 0)), (3, (700, 0))], ids=str
)
def test_decoding(queries, window, kind):
    offsets = np.array([1400, 5, -9])
    check(
        queries,
        1500,
        batch=3,
        heads=(8, 2),
        window=window,
        query_offset=offsets,
        return_residual=True,
        **TYPES[kind],
    )


@crossed({"queries, group": [(1, 4), (16, 3)], "keys": [200, 900]})
def test_decoding_between_padding(queries, group, keys):
    position = np.arange(keys)
    is_real = np.stack([position < 150, position > keys - 99, position < 0, position % 37 > 4])
    ids = (
        np.where(np.arange(queries) == 2, -1, [[7]] * 4),
        np.where(is_real, position // 180 % 2 + 7, -1),
    )
    options = {"window": (None, None), "query_offset": 0, "logits_soft_cap": 4.0, "sinks": True}
    check(queries, keys, batch=4, heads=(group, 1), size=32, segment_ids=ids, **options)


def test_each_way_of_decoding_reaches_the_kernel(on_a_gpu):
    q, cache = np.zeros((2, 1, 4, 64), np.float16), np.zeros((2, 20000, 1, 64), np.float16)
    lengths, spans = np.array([5, 1500]), "sm80/key_spans + "
    for attend, first in [
        (
            functools.partial(
                jax_ops.sliding_window_attention, window=(19000, 0), query_offset=lengths
            ),
            "",
        ),
        (functools.partial(jax_ops.dot_product_attention, key_value_seq_lengths=lengths), ""),
        (functools.partial(jax_ops.flax.dot_product_attention, mask=np.arange(20000) < 9), spans),
    ]:
        assert jax_ops.explain(attend, q, cache, cache).endswith(
            f": {first}sm80/decode + sm80/join_pieces"
        )


@crossed({"size": [12, 64, 128], "dtype": ["bfloat16", "float32"]})
def test_packed_layout(dtype, size):
    check(140, batch=2, heads=(3, 3), size=size, dtype=dtype, packed=True, window=(40, 8))


@crossed({"size": [64, 128, 256], "queries, offset": [(130, [60, 700]), (1, [799, 650])]})
def test_every_option_together(queries, offset, size):
    key_ids = documents(2, 800, 5) // 8
    query_ids = np.stack(
        [np.pad(ids, (0, 200))[o : o + queries] for ids, o in zip(key_ids, offset, strict=True)]
    )
    check(
        queries, 800, batch=2, heads=(6, 2), size=size, value_size=48, window=(600, 3), scale=0.2,
        logits_soft_cap=4.0, sinks=True, segment_ids=(query_ids, key_ids),
        query_offset=np.array(offset), return_residual=True,
    )  # fmt: skip


def test_a_window_wide_enough_for_one_backward_pass():
    check(70, 1100, heads=(3, 1), window=(1023, 0), query_offset=1030)
