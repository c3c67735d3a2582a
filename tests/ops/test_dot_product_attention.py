"""Masks, ranges, a bias and dropout: under the accuracy rule, and against jax.nn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import dense, visibility
from harness import (
    HAS_GPU,
    assert_accurate,
    assert_close,
    assert_same_bits,
    kernel_results,
    random,
    results_on,
    with_gradients,
)
from operator_table import assert_trees_close
from test_attention import TYPES, documents

import jax_ops
from jax_ops._attention import arguments, pairs, ranges
from jax_ops.flax import attention_fn

KEY = jax.random.key(5)


def dropout_factors(batch, heads, queries, keys, rate, rng=KEY, implementation="xla"):
    """[batch, heads, queries, keys], read off equal weights by values that are the identity."""
    q, k = np.zeros((batch, queries, heads, 1), "f"), np.zeros((batch, keys, heads, 1), "f")
    v = np.broadcast_to(np.eye(keys, dtype="f")[:, None], (batch, keys, heads, keys))
    out = jax_ops.dot_product_attention(
        q, k, v, dropout_rate=rate, dropout_rng=rng, implementation=implementation
    )
    return (np.asarray(out).swapaxes(1, 2) > 0) / (1 - rate)


def check(
    queries=90, keys=None, *, batch=2, heads=(4, 2), size=32, dtype="bfloat16", bias=None,
    bias_type=None, learned_sinks=False, **options,
):  # fmt: skip
    """`bias` is a shape, or an array."""
    keys = keys or queries
    q, out_grad = (random(seed, (batch, queries, heads[0], size), dtype) for seed in (0, 4))
    operands = {"query": q} | {
        name: random(seed, (batch, keys, heads[1], size), dtype)
        for seed, name in enumerate(["key", "value"], 1)
    }
    if learned_sinks:
        operands["sinks"] = random(3, heads[:1], dtype)
    if bias is not None:
        bias = random(6, bias) if isinstance(bias, tuple) else bias
        operands["bias"] = bias.astype(jnp.dtype(bias_type or dtype))
    left, right = options.get("local_window_size", (None, None))
    window = left, 0 if options.get("is_causal") else right
    given = options.get("query_offset"), options.get("segment_ids")
    visible = visibility(batch, queries, keys, window, *given)
    start, end = (np.expand_dims(x, -1) for x in options.get("key_ranges", (0, keys)))
    visible &= (start <= np.arange(keys)) & (np.arange(keys) < end)
    visible &= np.arange(queries)[:, None] < np.reshape(
        options.get("query_seq_lengths", queries), (-1, 1, 1)
    )
    visible &= np.arange(keys) < np.reshape(options.get("key_value_seq_lengths", keys), (-1, 1, 1))
    visible = visible[:, None] & options.get("mask", True)
    rate = options.get("dropout_rate")
    dropout = dropout_factors(batch, heads[0], queries, keys, rate) if rate else 1

    def operator(*arrays, implementation):
        rest = {"return_residual": True, "dropout_rng": KEY, "implementation": implementation}
        return jax_ops.dot_product_attention(
            **dict(zip(operands, arrays, strict=True)), **options, **rest
        )

    def oracle(*arrays):
        named = dict(zip(operands, arrays, strict=False))
        sinks = named.get("sinks", options.get("sinks", np.full(heads[0], -np.inf)))
        *results, sinks_grad, bias_grad = dense(
            *arrays[:3],
            sinks,
            arrays[-1][0],
            np.where(visible.any(-1).swapaxes(1, 2) | np.isfinite(sinks), arrays[-1][1], 0),
            visible,
            size**-0.5,
            options.get("logits_soft_cap"),
            named.get("bias", 0),
            dropout,
        )
        results += [sinks_grad] * learned_sinks
        if bias is not None:
            summed = tuple(i for i, n in enumerate((1,) * (4 - bias.ndim) + bias.shape) if n == 1)
            results.append(bias_grad.sum(summed).reshape(bias.shape))
        return results

    tf32 = dtype == "float32" and "precision" not in options
    cotangent = out_grad, random(5, q.shape[:3])
    assert_accurate(operator, oracle, list(operands.values()), cotangent, tf32=tf32)


def coin(seed, shape):
    return random(seed, shape) > -0.3


POSITION = np.arange(90)
MASKS = {
    "causal": POSITION[:, None] >= POSITION,
    "random": coin(7, (2, 1, 90, 90)),
    "by-head": coin(7, (4, 90, 90)),
    "causal-or-not-by-head": (POSITION[:, None] >= POSITION)
    | np.array([1, 0, 0, 1], bool)[:, None, None],
    "blocks": coin(8, (2, 1, 6, 6)).repeat(16, 2).repeat(16, 3)[..., :90, :90],
    "keys": coin(7, (2, 1, 1, 90)),
    "keys-by-head": coin(7, (2, 4, 1, 90)),
    "queries": coin(7, (90, 1)),
    "falling": POSITION[:, None] + POSITION < 70,
    "nothing": np.zeros((90, 90), bool),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    check(mask=MASKS[name])


@pytest.mark.parametrize(
    "bounds",
    [
        (0, np.maximum(np.arange(300) + 1, np.array([[40], [170]]))),
        (np.arange(300) // 70 * 70, np.arange(300) // 70 * 70 + 70),
        tuple(np.random.default_rng(0).integers(-50, 350, (2, 2, 300))),
        (280 - np.arange(300), 300 - np.arange(300)),
    ],
    ids=["prefix", "blocks", "random", "falling"],
)
@pytest.mark.parametrize("window", [(None, None), (100, 20)], ids=str)
def test_key_ranges(bounds, window):
    check(300, heads=(2, 1), key_ranges=bounds, local_window_size=window)


@pytest.mark.parametrize("seed", range(6))
def test_ranges_against_brute_force(seed):
    """They must hold every visible pair, and claim no holes only where there are none."""
    rng = np.random.default_rng(seed)
    start, end = rng.integers(-5, 45, (2, 2, 30))
    if seed < 2:
        start, end = np.sort(start), np.sort(start) + 7
    mask = rng.random((2, 1, 30, 40)) < 0.95 if seed % 2 else None
    heads = arguments.parse_heads(np.zeros((2, 30, 1, 1)), *[np.zeros((2, 40, 1, 1))] * 2)
    keywords = attention_fn(window=(12, 15), query_offset=[0, 9]).options
    options, operands = arguments.parse(heads, **keywords)
    operands = pairs.with_key_ranges(pairs.with_mask(options.split, operands, mask), (start, end))
    summary = jax.jit(ranges.summarise, static_argnums=0)(options, operands)

    visible = visibility(2, 30, 40, (12, 15), [0, 9]) & (True if mask is None else mask[:, 0])
    visible &= (start[..., None] <= np.arange(40)) & (np.arange(40) < end[..., None])
    for got, seen in (summary.key_ranges, visible), (summary.query_ranges, visible.swapaxes(1, 2)):
        first, last, has_holes = np.split(np.asarray(got), 3, -1)
        inside = (first <= np.arange(seen.shape[-1])) & (np.arange(seen.shape[-1]) < last)
        assert not (seen & ~inside).any()
        np.testing.assert_array_equal(has_holes[..., 0], (inside & ~seen).any(-1))
        np.testing.assert_array_equal(inside.any(-1), seen.any(-1))
        assert seed > 0 or not has_holes.any()


@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 90), (1, 4, 70, 90), (2, 1, 70, 90), (70, 90), (4, 1, 90), (90,), (4, 70, 1)],
    ids=str,
)
def test_a_bias_of_any_shape(shape):
    check(70, 90, bias=shape, dtype="float32", precision="highest", sinks=random(3, (4,)))


def check_splits():
    """For each of two biases, blocks take five sequences and four, and their sums are added."""
    x, bias = random(0, (2, 9, 70, 1, 8), "bfloat16"), random(1, (2, 70, 70))

    @jax.vmap
    def gradient(x, bias):
        attend = functools.partial(jax_ops.dot_product_attention, x, x, x, implementation="cuda")
        return jax.grad(lambda b: attend(b).sum())(bias)

    whole, first, second = (kernel_results(gradient, y, bias) for y in (x, x[:, :5], x[:, 5:]))
    assert_same_bits(whole, jax.tree.map(np.add, first, second))


def test_blocks_divide_the_sequences_that_share_a_small_bias():
    options = {"bias": (2, 49, 49), "key_value_seq_lengths": np.arange(14) * 4}
    check(49, batch=14, heads=(2, 1), size=8, **options)
    check_splits()


@pytest.mark.parametrize("bias_type", ["float16", "float32"])
def test_a_bias_of_another_type(bias_type):
    check(bias=(4, 90, 90), bias_type=bias_type, is_causal=True)


def test_alibi_at_large_positions():
    bias = 2.0 ** np.arange(-2, 2)[:, None, None] * (5000 + POSITION)
    check(bias=bias, bias_type="float32", is_causal=True, dtype="float16")


def test_a_bias_of_minus_infinity_masks():
    check(
        bias=np.where(MASKS["random"] & (POSITION[:, None] != 3), 0.5, -np.inf), learned_sinks=True
    )


def every_option(queries, keys, heads=4):
    return {
        "mask": coin(7, (2, 1, queries, keys)),
        "bias": (1, heads, queries, keys),
        "local_window_size": (100, 30),
        "query_offset": np.array([keys - queries, 20]),
        "key_ranges": (np.arange(queries) % 9, keys - np.arange(queries) % 7),
        "key_value_seq_lengths": np.array([keys, keys - 40]),
        "segment_ids": (documents(2, queries) % 2, documents(2, keys) % 2),
        "logits_soft_cap": 3.0,
        "learned_sinks": True,
        "dropout_rate": 0.25,
    }


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *zip(TYPES, (64, 128, 128, 64), strict=True),
        ("bfloat16", 256),
        ("tf32", 256),
        ("float16", 512),
    ],
)
def test_every_option_together(kind, size):
    # Where our errors are as large as XLA's, four sinks are too few to compare them by.
    heads = 16 if kind == "float32" else 4
    check(50, 130, heads=(heads, 2), size=size, **TYPES[kind], **every_option(50, 130, heads))


def test_every_option_with_a_refined_gradient():
    check(50, 130, precision="highest", **every_option(50, 130))


def test_every_option_in_a_decode_that_is_split():
    check(3, 600, **every_option(3, 600) | {"local_window_size": (None, None), "dropout_rate": 0})


@pytest.mark.parametrize("size", [264, 512])
def test_large_heads(size):
    check(batch=1, heads=(2, 1), size=size, is_causal=True)


def test_lengths():
    check(batch=3, query_seq_lengths=[90, 0, 33], key_value_seq_lengths=[0, 90, 41])


CACHE_LENGTHS = [0, 1, 133, 300, 2**31 - 1, -(2**31)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"query_offset": 5, "query_seq_lengths": [1, 1, 0, 1, 1, 1], "learned_sinks": True},
        {"bias": (4, 1, 300), "mask": coin(7, (300,)), "key_ranges": (1, 200), "dropout_rate": 0.5},
        {"query_offset": 140, "local_window_size": (20, None)},
        {"query_offset": 140, "is_causal": True},
    ],
    ids=["alone", "padded", "general", "window", "causal"],
)
def test_one_query_and_its_keys_lengths(options):
    check(1, 300, batch=6, key_value_seq_lengths=CACHE_LENGTHS, **options)


def test_a_cache_may_hold_nan_past_its_lengths(implementation):
    is_real = (np.arange(300) < np.c_[CACHE_LENGTHS])[..., None, None]
    q, cotangent = (random(i, (6, 1, 4, 8)) for i in range(2))

    @jax.jit
    def results(lengths, filler):
        cache = [jnp.where(is_real, random(i, (6, 300, 2, 8)), filler) for i in (2, 3)]
        options = {"key_value_seq_lengths": lengths, "implementation": implementation}
        attend = functools.partial(jax_ops.dot_product_attention, **options)
        return with_gradients(attend)((q, *cache), cotangent)

    assert_same_bits(*(results(np.int32(CACHE_LENGTHS), filler) for filler in (np.nan, 0.0)))


def test_a_long_sequence_with_no_window():
    """XLA then takes one block of queries after another."""
    check(1100, 40, batch=1, heads=(2, 1), size=8, bias=(2, 1, 40), mask=coin(7, (1100, 40)))


@pytest.mark.parametrize("shape", [(400, 400), (2, 1, 400)], ids=str)
def test_a_bias_and_a_mask_under_a_narrow_window(shape):
    """XLA then gathers the keys near each block."""
    options = {"mask": coin(7, shape), "local_window_size": (20, 3), "dropout_rate": 0.5}
    check(400, batch=1, heads=(2, 1), size=8, bias=shape, **options)


@pytest.fixture
def attend(implementation):
    with jax.default_matmul_precision("highest"):
        yield functools.partial(jax_ops.dot_product_attention, implementation=implementation)


@pytest.mark.parametrize("seed", range(12 if HAS_GPU else 8))
def test_it_is_jax_nns(attend, seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(seed)
    batch, (queries, keys) = pick((2,), (2,), ()), pick((20, 20), (9, 30))
    shapes = [(*batch, queries, 4, 8), *[(*batch, keys, pick(1, 2, 4), 8)] * 2]
    shapes += pick([], [(1, 4, queries, keys)], [(keys,)])
    count = batch or (1,)
    options = {
        # Every query sees a key, since otherwise the two differ on purpose.
        "mask": pick(None, coin(7, (*count, 1, queries, keys)) | np.eye(queries, keys, dtype=bool)),
        "scale": pick(None, 0.3),
        "is_causal": pick(False, True),
        "query_seq_lengths": np.full(count, 7, np.int32),
        "key_value_seq_lengths": pick(None, np.full(count, 11, np.int32)),
        "local_window_size": pick(None, 3, (4, 1)),
    }
    if options["key_value_seq_lengths"] is None:
        options["query_seq_lengths"] = pick(None, options["query_seq_lengths"])
    arrays = [random(i, s) for i, s in enumerate(shapes)], random(9, shapes[0])
    ours, theirs = (
        jax.jit(with_gradients(functools.partial(f, **options)))(*arrays)
        for f in (attend, jax.nn.dot_product_attention)
    )
    assert_trees_close(ours, theirs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_bias_of_the_types_minimum(attend, dtype):
    """It hides a key beside any other, and a row that has no other takes the mean, as in jax.nn."""
    bias = jnp.array([[0, 0, 1], [1, 1, 1]], dtype) * jnp.finfo(dtype).min
    q, k, v = jnp.ones((2, 1, 1)), jnp.ones((3, 1, 1)), jnp.array([1.0, 2, 6])[:, None, None]
    out, _, _, value_grad, _ = with_gradients(attend)((q, k, v, bias), jnp.ones((2, 1, 1)))
    assert_close(out.ravel(), [1.5, 3])
    assert_close(value_grad.ravel(), [5 / 6, 5 / 6, 1 / 3])


IS_REAL = POSITION < 41


@pytest.mark.parametrize(
    "options",
    [
        {"mask": IS_REAL & IS_REAL[:, None] & MASKS["by-head"]},
        {"key_ranges": (0, np.where(IS_REAL, 41 - POSITION % 3, 0))},
        {"query_seq_lengths": 41, "key_value_seq_lengths": 41},
    ],
    ids=["mask", "ranges", "lengths"],
)
def test_what_is_masked_out_may_hold_nan(implementation, options):
    attend = functools.partial(
        jax_ops.dot_product_attention, **options, implementation=implementation
    )

    def results(filler):
        *arrays, cotangent = (
            np.where(IS_REAL[:, None, None], random(i, (90, 4, 8)), filler) for i in range(4)
        )
        bias = np.where(IS_REAL & IS_REAL[:, None], random(5, (90, 90)), filler)
        return results_on(implementation, with_gradients(attend), [*arrays, bias], cotangent)

    jax.tree.map(np.testing.assert_array_equal, results(np.nan), results(1.0))


def test_dropouts_rate_and_independence():
    dropped = dropout_factors(4, 8, 200, 256, 0.3) == 0
    noise = (dropped - 0.3) / np.sqrt(0.3 * 0.7)
    products = [noise * np.roll(noise, shift, axis) for axis in range(4) for shift in (1, 2)]
    products.append(products[4] * np.roll(products[4], 1, 3))  # The corners of a square.
    products.append(noise * ((dropout_factors(4, 8, 200, 256, 0.3, jax.random.key(6)) == 0) - 0.3))
    for x in (noise, *products):
        assert abs(x.mean()) < 5 / np.sqrt(x.size)
    for axis in (2, 3):  # No row and no column is favoured.
        assert 0.95 < noise.sum(axis).std() / np.sqrt(noise.shape[axis]) < 1.05


@pytest.mark.parametrize("rng", [KEY, jax.random.PRNGKey(5), jax.random.key(5, impl="rbg")])
def test_dropouts_pattern_depends_only_on_the_key_and_the_indices(rng):
    small = dropout_factors(2, 3, 20, 40, 0.5, rng, "cuda")
    assert 0.4 < (small == 0).mean() < 0.6
    np.testing.assert_array_equal(small, dropout_factors(3, 4, 50, 70, 0.5, rng)[:2, :3, :20, :40])


def test_a_traced_dropout_rate(attend):
    x = random(0, (20, 2, 8))
    run = functools.partial(attend, x, x, x, dropout_rng=KEY)
    traced = jax.jit(lambda rate: run(dropout_rate=rate))
    assert_trees_close([traced(0.25), traced(0.0)], [run(dropout_rate=0.25), run()])
    assert np.isnan(traced(1.0)).all()


def test_a_shared_bias_and_its_gradient_are_not_copied_for_each_sequence():
    def loss(x, bias):
        return jax_ops.dot_product_attention(x, x, x, bias, implementation="cuda").sum()

    text = jax.jit(jax.grad(loss, 1)).lower(np.ones((7, 50, 3, 8)), np.ones((3, 50, 50))).as_text()
    assert "1x3x1x50x50xf32" in text and "7x3x1x50x50" not in text


def test_xla_takes_linear_memory_with_no_window():
    def temporary_bytes(tokens):
        def loss(x):
            options = {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": KEY}
            return jax_ops.reference.dot_product_attention(x, x, x, x[:, 0, 0], **options).sum()

        program = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((tokens, 2, 8), "float32"))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) <= 11 * temporary_bytes(2048)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": np.ones((3, 5, 5), bool)}, ValueError, "mask"),
        ({"mask": np.ones((5, 5))}, TypeError, "mask must hold booleans"),
        ({"bias": np.ones((5, 4))}, ValueError, "bias"),
        ({"bias": np.ones((5, 5), int)}, TypeError, "bias"),
        ({"is_causal": "yes"}, TypeError, "is_causal"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size"),
        ({"local_window_size": -1}, ValueError, "local_window_size"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, "query_seq_lengths"),
        ({"key_value_seq_lengths": [1.5, 2]}, TypeError, "key_value_seq_lengths"),
        ({"key_ranges": np.zeros((2, 5), int)}, TypeError, "key_ranges must be a pair"),
        ({"key_ranges": (0, [1, 2])}, ValueError, "key_ranges"),
        ({"dropout_rate": 1, "dropout_rng": KEY}, ValueError, "dropout_rate"),
        ({"dropout_rate": -0.1, "dropout_rng": KEY}, ValueError, "dropout_rate"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is required"),
        ({"dropout_rate": 0.1, "dropout_rng": 0}, TypeError, "dropout_rng"),
        ({"dropout_rate": 0.1, "dropout_rng": jax.random.split(KEY)}, ValueError, "dropout_rng"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jax_ops.dot_product_attention(*[np.zeros((2, 5, 2, 4))] * 3, **change)
