"""paged_attention: its values, what it must not read, its transforms and its errors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import dense, visibility
from harness import (
    HAS_GPU,
    TARGETS,
    assert_accurate,
    assert_close,
    assert_same_bits,
    crossed,
    random,
    results_on,
)
from jax.sharding import PartitionSpec as P
from meshes import Divided, collectives
from operator_table import assert_trees_close

import jax_ops
from jax_ops import paged_attention

FLOAT8 = "float8_e4m3fn"
# Enough for a prefill's rows to fill the device.
GROUP, CHUNK = (21, 140) if HAS_GPU else (3, 70)
bind = functools.partial


def paginate(rows, visible, page):
    """Shuffled pools and their table. What no query sees is NaN, and its entries are -1."""
    is_seen = visible.any(1).reshape(len(visible), -1, page)
    order = np.random.default_rng(0).permutation(is_seen[..., 0].size)
    table = np.where(is_seen.any(-1), np.argsort(order).reshape(len(visible), -1), -1)
    pools = [x.reshape(-1, page, *x.shape[2:]).copy() for x in rows]
    for pool in pools:
        pool[~is_seen.reshape(-1, page)] = np.nan
    return [pool[order] for pool in pools], table


def check(
    lengths, queries=1, *, heads=(4, 2), size=64, value_size=None, page=16, dtype="bfloat16",
    cache=None, window=(None, 0), **options,
):  # fmt: skip
    lengths = np.array(lengths)
    batch, keys, value_size = len(lengths), (lengths.max() // page + 2) * page, value_size or size
    q = random(0, (batch, queries, heads[0], size), dtype)
    rows = [random(n, (batch, keys, heads[1], n), cache or dtype) for n in (size, value_size)]
    rows[1] = rows[1][:, ::-1]
    visible = visibility(batch, queries, keys, window, lengths - queries)
    visible &= np.arange(keys) < lengths[:, None, None]
    pools, table = paginate(rows, visible, page)

    def oracle(q, *_):
        k, v = (
            x.astype(q.dtype) * np.reshape(options.get(f"{name}_scale", 1), (-1, 1))
            for name, x in zip(("key", "value"), rows, strict=True)
        )
        sinks = np.asarray(options.get("sinks", [-np.inf] * heads[0]), q.dtype)
        zeros = np.zeros((*q.shape[:3], value_size))
        rest = visible, options.get("scale", size**-0.5), options.get("logits_soft_cap")
        return dense(q, k, v, sinks, zeros, zeros[..., 0], *rest)[:2]

    def operator(*arrays, **rest):
        return paged_attention(
            *arrays, table, lengths, window=window, return_residual=True, **options, **rest
        )

    assert_accurate(operator, oracle, [q, *pools], None)


TYPES = [("bfloat16", None), ("float16", FLOAT8), ("float16", None), ("bfloat16", FLOAT8)]


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "cache"), TYPES)
def test_every_type_and_size(dtype, cache, size):
    check([0, 300, 33], heads=(3, 1), size=size, dtype=dtype, cache=cache)


@pytest.mark.parametrize("size", [12, 128])
def test_float32(size):
    check([290, 1], 2, heads=(2, 1), size=size, dtype="float32")


@crossed({"page": [16, 48, 256], "window": [(None, 0), (300, 0), (0, 0), (20, 2)]})
def test_lengths_on_and_beside_an_edge(page, window):
    check(
        [0, 1, 2, *(n * page + i for n in (1, 2) for i in (-1, 0, 1))], 3, page=page, window=window
    )


@crossed({"group, queries": [(1, 1), (16, 1), (7, 3), (8, 4), (16, 16)], "cache": [None, FLOAT8]})
def test_groups_and_several_queries(group, queries, cache):
    check([5, 400], queries, heads=(group, 1), size=32, cache=cache)


@crossed({"size, cache": [(24, None), (64, FLOAT8), (256, FLOAT8)], "heads": [(5, 1), (16, 2)]})
def test_a_short_cache_takes_one_kernel(size, cache, heads, planned):
    """Some of a block's warps get no keys, and one row has none at all."""
    sinks = np.linspace(-1, 1, heads[0])
    check([0, 1, 33, 60], 2, heads=heads, size=size, cache=cache, sinks=sinks)
    assert planned == {"sm80/decode"}


@pytest.mark.hopper
@crossed(
    {
        "size, dtype, page, group, queries": [
            (24, "float16", 1536, 1, 1),
            (128, "bfloat16", 768, 5, 3),
            (200, "bfloat16", 384, 3, 1),
            (64, "bfloat16", 256, 7, 5),
            (256, "float16", 256, 16, 4),
        ],
        "length": [250, 0, 40],
    }
)
def test_few_rows_take_a_cluster_each(size, dtype, page, group, queries, length, planned):
    """Some of a cluster's blocks may get no keys."""
    options = {"size": size, "dtype": dtype, "page": page, "sinks": np.linspace(-1, 1, group)}
    check([length], queries, heads=(group, 1), **options)
    assert "sm90/decode" in planned


@pytest.mark.parametrize("lengths", [[5000] * 4, [4700, 0, 31, 2222]], ids=["equal", "ragged"])
def test_a_long_cache_is_shared_out(lengths, planned):
    check(lengths, heads=(2, 1), size=16, page=48, window=(4500, 0), sinks=[0.5, -1.0])
    assert planned - {"sm90/decode"} == {"sm80/decode", "sm80/join_pieces"}


@pytest.mark.parametrize("window", [(None, 0), (40, 0)], ids=str)
def test_a_long_chunk_of_queries(window):
    check([370, 100], 150, heads=(3, 1), size=16, window=window)


@pytest.mark.hopper
@crossed(
    {
        "size, dtype": [(40, "float16"), (128, "bfloat16"), (256, "bfloat16")],
        # A window of 1,000 keys gets longer tiles.
        "page, left, length": [
            *[(16, None, 370), (48, 40, 370), (256, 200, 370), (64, 0, 370)],
            *[(16, None, 1100), (128, None, 1100), (96, 1010, 1300)],
        ],
    }
)
def test_prefill_on_hopper(size, dtype, page, left, length, planned):
    sinks = np.linspace(-1, 1, 2 * GROUP)
    options = {"size": size, "dtype": dtype, "page": page, "window": (left, 0), "sinks": sinks}
    check([length, 0, 30, 256], 70, heads=(2 * GROUP, 2), **options)
    assert "sm90/forward" in planned


@pytest.mark.portable
@crossed(
    {
        "size, dtype": [(40, "float16"), (128, "bfloat16"), (256, "bfloat16")],
        "page, left": [(16, None), (48, 520), (256, 600)],
    }
)
def test_prefill_on_other_gpus(size, dtype, page, left, planned):
    options = {"size": size, "dtype": dtype, "page": page, "window": (left, 0)}
    options |= {"sinks": np.linspace(-1, 1, 2 * GROUP), "logits_soft_cap": 3.0}
    check([700, 0, 30, 256], CHUNK, heads=(2 * GROUP, 2), **options)
    assert "sm80/forward_wide" in planned


@pytest.fixture(
    params=[
        pytest.param("sm90/forward", marks=pytest.mark.hopper),
        pytest.param("sm80/forward_wide", marks=pytest.mark.portable),
    ]
)
def on_tiles(request, planned):
    yield
    assert request.param in planned


@crossed(
    {
        "size, value_size, dtype, cache": [
            (48, 64, "float16", FLOAT8),
            (128, 128, "bfloat16", FLOAT8),
            (64, 256, "bfloat16", FLOAT8),
            (64, 64, "bfloat16", None),
        ],
        "page, left, cap": [(48, 520, 3.0), (16, None, None)],
    }
)
def test_prefill_with_scales_and_8_bits(size, value_size, dtype, cache, page, left, cap, on_tiles):
    options = {"size": size, "value_size": value_size, "dtype": dtype, "cache": cache, "page": page}
    options |= {"key_scale": [0.5, -2.0], "value_scale": [0.25, 3.0], "logits_soft_cap": cap}
    check([1100, 0, 30, 256], CHUNK, heads=(2 * GROUP, 2), window=(left, 0), **options)


def test_prefill_on_8_bits_has_the_bits_of_16(on_tiles):
    """With every code but NaN, and scales that differ along a mapped axis."""
    q, table = (
        random(0, (4, 150, GROUP, 32), "bfloat16") / 512,
        np.arange(4 * 34).reshape(4, 34) % 7,
    )
    codes = np.random.default_rng(0).integers(0, 256, (2, 7, 16, 1, 32), np.uint8)
    pools = np.where(codes % 128 == 127, 0, codes).view(jnp.float8_e4m3fn)

    def attend(pools):
        call = bind(
            paged_attention, q.astype(jnp.bfloat16), *pools, table, 540, implementation="cuda"
        )
        return jax.vmap(lambda x: call(key_scale=0.5, value_scale=x))(np.float32([1, -4]))

    wide = results_on("cuda", attend, pools.astype(jnp.bfloat16))
    for got, want in zip(results_on("cuda", attend, pools), wide, strict=True):
        assert_same_bits(got, want)
        assert_close(got[1], -4 * np.float32(got[0]), 0)


def check_bad_prefill(table, lengths, left, is_bad):
    """Of 300 queries a row, with mapped pools of 7 pages."""
    q, pools = random(0, (4, 300, GROUP, 8), "bfloat16"), random(1, (2, 7, 16, 1, 8), "bfloat16")

    def attend(implementation, table, lengths):
        options = {"window": (left, 0), "return_residual": True, "implementation": implementation}
        each = jax.vmap(lambda keys: paged_attention(q, keys, pools[0], table, lengths, **options))
        return each(pools)

    want, is_bad = jax.jit(bind(attend, "xla"))(table, lengths), is_bad[..., None]
    for got in results_on("cuda", bind(attend, "cuda"), table, lengths):
        assert (np.isnan(got[0]) == is_bad[..., None]).all() and (np.isnan(got[1]) == is_bad).all()
        for x, y in zip(got, want, strict=True):
            np.testing.assert_allclose(np.float32(x), np.float32(y), 2**-6, 2**-6)


@pytest.mark.hopper
def test_prefill_with_bad_pages_and_lengths_and_mapped_pools(planned):
    table, is_bad = np.arange(4 * 20).reshape(4, 20) % 7, np.zeros((4, 300), bool)
    table[0, 0], table[0, 10], table[3, 19] = 2**31 - 1, -1, 7
    is_bad[0, 140:160] = is_bad[1:3] = is_bad[3, 294:] = True
    check_bad_prefill(table, np.array([320, 321, -1, 310]), 4, is_bad)
    assert planned >= {"sm90/forward", "sm80/bad_pages"}


@pytest.mark.portable
def test_the_same_on_other_gpus(planned):
    table, is_bad = np.arange(4 * 54).reshape(4, 54) % 7, np.zeros((4, 300), bool)
    table[0, 0], table[0, 5], table[3, 53] = 2**31 - 1, -1, 7
    is_bad[0, :43] = is_bad[1:3] = is_bad[3, 294:] = True
    check_bad_prefill(table, np.array([864, 865, -1, 854]), 511, is_bad)
    assert planned >= {"sm80/forward_wide", "sm80/bad_pages"}


@pytest.mark.parametrize("rows", [70, 1030])
def test_many_rows(rows):
    check([280, *np.arange(rows - 2) % 19, 270], heads=(1, 1), size=8)


@pytest.mark.parametrize("cache", [None, FLOAT8])
def test_every_option(cache):
    options = {"key_scale": [0.5, -2.0], "value_scale": 0.25, "logits_soft_cap": 3.0, "scale": 0.2}
    sinks = [0.5, -np.inf, 3.0, -1.0]
    check([700, 0, 9], 2, size=48, value_size=80, cache=cache, sinks=sinks, **options)


def test_every_float8_value(implementation):
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).reshape(16, 16)
    table, lengths = np.arange(16)[:, None], np.ones(16, int)
    pool = np.broadcast_to(codes[:, None, None], (16, 16, 1, 16))
    is_number = ~np.isnan(codes).any(1)[:, None]
    for dtype in ("bfloat16", "float16"):
        q = np.broadcast_to(np.eye(16, dtype=jnp.dtype(dtype)), (16, 1, 16, 16))

        def both(q, pool):
            options = {"scale": 1.0, "return_residual": True, "implementation": implementation}
            attend = bind(paged_attention, q, page_table=table, lengths=lengths, **options)
            return attend(0 * pool[:1].repeat(16, 0), pool)[0], attend(pool, pool)[1]

        for values, scores in results_on(implementation, both, q, pool):
            assert_close(values[:, 0, 0], codes, 0)
            assert_close(scores[:, 0], np.where(is_number, np.float64(codes), np.nan))


Q, KEYS, VALUES = random(0, (3, 2, 4, 8)), random(1, (7, 16, 2, 8)), random(2, (7, 16, 2, 8))
TABLE, LENGTHS = np.arange(3 * 20).reshape(3, 20) * 3 % 7, np.array([320, 17, 100])
OPERANDS = Q, KEYS, VALUES, TABLE, LENGTHS


@pytest.fixture
def attend(implementation):
    with jax.default_matmul_precision("highest"):
        yield bind(paged_attention, implementation=implementation)


def expected(q=Q, keys=KEYS, values=VALUES, **options):
    rows = [np.asarray(x)[TABLE].reshape(3, -1, 2, 8) for x in (keys, values)]
    options |= {"window": (None, 0), "query_offset": LENGTHS - 2, "precision": "highest"}
    return jax_ops.reference.sliding_window_attention(q, *rows, **options)


@pytest.mark.parametrize("entry", [-1, 7, 2**31 - 1, -(2**31)])
def test_a_bad_entry_reaches_only_the_queries_that_see_it(attend, entry):
    table = TABLE.copy()
    table[0, 11] = table[1, 1] = table[2, 7] = entry
    is_bad = np.array([[True, True], [False, True], [False, False]])[..., None]
    out, lse = jax.jit(bind(attend, return_residual=True))(Q, KEYS, VALUES, table, LENGTHS)
    assert (np.isnan(out) == is_bad[..., None]).all() and (np.isnan(lse) == is_bad).all()
    assert_trees_close(*(np.where(is_bad[..., None], 0, x) for x in (out, expected())))


@pytest.mark.parametrize("length", [321, -1, 2**31 - 1, -(2**31)])
def test_a_bad_length_gives_its_row_nan(attend, length):
    out, lse = jax.jit(bind(attend, return_residual=True))(
        *OPERANDS[:4], np.array([320, length, 100])
    )
    assert np.isnan(out[1]).all() and np.isnan(lse[1]).all()
    assert_trees_close(out[::2], expected()[::2])


def test_a_sink_of_infinity_takes_all_the_weight(attend):
    out, lse = attend(*OPERANDS, sinks=[np.inf] * 4, return_residual=True)
    assert not out.any() and (lse == np.inf).all()


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_token_by_token_on_a_ring_equals_the_prefill(attend, loop):
    q, k, v = (random(i, (1, 50, 2, 8)) for i in range(3))
    table, window = np.arange(4)[None] % 2, (31, 0)

    def step(i, state):
        *pools, out = state
        pools = [
            x.at[i // 16 % 2, i % 16].set(jnp.asarray(y)[0, i])
            for x, y in zip(pools, (k, v), strict=True)
        ]
        new = attend(jnp.asarray(q)[:, i, None], *pools, table, i + 1, window=window)
        return *pools, out.at[:, i].set(new[:, 0])

    def run(pools, steps):
        state = *pools, jnp.zeros_like(q)
        return jax.lax.fori_loop(0, 50 if loop == "scan" else steps, step, state)

    pools = [jnp.full((3, 16, 2, 8), np.nan) for _ in "kv"]
    compiled = jax.jit(run, donate_argnums=0).lower(pools, 50).compile()
    assert not re.search(r"f32\[3,16,2,8\]\S* copy\(", compiled.as_text())
    whole = jax_ops.reference.sliding_window_attention(q, k, v, window=window)
    assert_trees_close(compiled(pools, 50)[-1], whole)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap(attend, in_axes):
    def call(q, keys, scale):
        return attend(q, keys, VALUES, TABLE, LENGTHS, key_scale=scale)

    pairs = (Q, 2 * Q), (KEYS, -KEYS), (0.5, 3.0)
    given = [x if axis == 0 else (x[0],) * 2 for x, axis in zip(pairs, in_axes, strict=True)]
    mapped = [np.stack(x) if axis == 0 else x[0] for x, axis in zip(given, in_axes, strict=True)]
    each = [expected(q, keys * scale) for q, keys, scale in zip(*given, strict=True)]
    assert_trees_close(jax.jit(lambda: jax.vmap(call, in_axes)(*mapped))(), np.stack(each))


def test_other_spellings(attend):
    want = attend(*OPERANDS, scale=0.5)
    assert_same_bits(attend(*(x.tolist() for x in OPERANDS), scale=0.5), want)
    assert_same_bits(attend(*(x.astype(x.dtype.newbyteorder()) for x in OPERANDS), scale=0.5), want)
    assert_trees_close(jax.jit(attend)(*OPERANDS, scale=0.5), want)
    rounded = Q.astype(np.float16)
    assert_trees_close(attend(rounded, *OPERANDS[1:]), expected(np.float32(rounded)))


def test_debugging_modes(attend):
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    want = expected(keys=2 * KEYS, sinks=np.zeros(4))
    with jax.disable_jit(), jax.debug_nans(), strict[0], strict[1]:
        got = attend(*OPERANDS, key_scale=2, sinks=np.zeros(4))
    assert_trees_close(got, want)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("implementation", ["xla", None if HAS_GPU else "cuda"])
def test_devices_divide_the_heads(way, implementation):
    def function(*operands, axis_name=None, **rest):
        return paged_attention(*operands, **rest)

    heads = P(None, None, "x")
    call = Divided(function, list(zip(OPERANDS, [heads] * 3 + [P()] * 2, strict=True)), heads)
    assert not collectives(call.check(way, implementation, x=2))


@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_more_devices_than_key_heads(way):
    def function(*operands, axis_name=None, **rest):
        return paged_attention(*operands[:5], sinks=operands[5], **rest)

    specs = P(None, None, "x"), *[P()] * 4, P("x")
    Divided(function, list(zip((*OPERANDS, random(3, 4)), specs, strict=True)), None).check(
        way, x=4
    )


def test_symbolic_shapes(attend):
    shapes = "b, t, 4, 8", "p, 16, 2, 8", "p, 16, 2, 8", "b, m", "b"
    operands = jax.device_put(OPERANDS)
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    export = jax.export.export(jax.jit(attend), disabled_checks=checks)
    assert_trees_close(
        export(*jax.export.symbolic_args_specs(operands, shapes)).call(*operands), expected()
    )


def test_empty_arrays(attend):
    assert attend(Q[:0], KEYS, VALUES, TABLE[:0], LENGTHS[:0]).shape == (0, 2, 4, 8)
    assert attend(Q[:, :0], *OPERANDS[1:]).shape == (3, 0, 4, 8)
    for pages, columns in ((0, 20), (7, 0)):
        assert_close(attend(Q, KEYS[:pages], VALUES[:pages], TABLE[:, :columns], 0), 0 * Q)


@pytest.mark.parametrize(
    ("query", "pages", "size", "reason"),
    [
        ("float32", "bfloat16", 8, "type of query"),
        ("float32", FLOAT8, 16, "16-bit"),
        ("float64", "float64", 8, "float64"),
        ("bfloat16", FLOAT8, 8, "16 bytes"),
        ("float32", "float32", 132, "up to 256"),
    ],
)
def test_what_the_kernel_cannot_take_runs_on_xla(query, pages, size, reason):
    q, pool = random(0, (1, 1, 1, size), query), random(1, (1, 16, 1, size), pages)
    with jax.enable_x64(query == "float64"):
        assert_close(paged_attention(q, pool, pool, [[0]], [1])[0], pool[0, :1], 0)
        with pytest.raises(ValueError, match=reason):
            paged_attention(q, pool, pool, [[0]], [1], implementation="cuda")


def test_explain(on_a_gpu):
    assert jax_ops.explain(paged_attention, *OPERANDS).startswith(
        "paged_attention(float32[3,2,4,8], float32[7,16,2,8], float32[7,16,2,8]): sm80/decode"
    )


def test_it_has_no_gradient(attend):
    def loss(q, through=lambda x: x):
        return (q * attend(through(q), *OPERANDS[1:])).sum()

    for transform in (jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))):
        with pytest.raises(TypeError, match=r"paged_attention .* has no gradient"):
            transform(loss)(Q)
    assert_trees_close(jax.grad(loss)(Q, jax.lax.stop_gradient), expected())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query", Q[0], "query must be .rows"),
        ("query", Q[:, :, :3], "heads of query must be a multiple of the 2 heads of key_pages"),
        ("query", Q.astype(FLOAT8), "query must be float32"),
        ("key_pages", KEYS[0], "key_pages must be .pages"),
        ("key_pages", KEYS[:, :8], "key_pages .* multiple of 16, got 8"),
        ("key_pages", KEYS[..., :4], "key_pages must have the head size"),
        ("key_pages", KEYS.astype("float8_e5m2"), "key_pages must be .*float8_e4m3fn"),
        ("value_pages", VALUES[:6], "value_pages must have"),
        ("value_pages", VALUES.astype(FLOAT8), "value_pages must have the type"),
        ("page_table", TABLE[:2], "page_table must be .3, "),
        ("page_table", TABLE * 1.0, "page_table must hold integers"),
        ("page_table", TABLE + 1, r"page_table .* below 7 .* got 7 at \[0, 2\]"),
        ("lengths", [1, 2], "lengths must have shape"),
        ("lengths", [1, 2, 321], "lengths .* 320 .* got 321"),
        ("lengths", -1, "lengths .* got -1"),
        ("key_scale", [1, 2, 3], "key_scale must have shape"),
        ("value_scale", "large", "value_scale must be"),
        ("window", 128, "window must be a pair"),
        ("sinks", [0.0], "sinks must have"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(name, value, message):
    names = "query", "key_pages", "value_pages", "page_table", "lengths"
    with pytest.raises((ValueError, TypeError), match=message):
        paged_attention(**dict(zip(names, OPERANDS, strict=True)) | {name: value})
