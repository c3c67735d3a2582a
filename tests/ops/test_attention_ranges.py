"""Attention on values far from those of a unit normal: large scores, offsets and large caps."""

import functools

import jax
import numpy as np
import pytest
from attention_oracle import check, dense, visibility
from harness import HAS_GPU, crossed, random, results_on, with_gradients

import jax_ops

# Queries, keys, query heads, and the options. On Hopper these reach every kernel.
SHAPES = {
    "narrow": (200, 200, 1, {"window": (64, 0)}),
    "grouped": (90, 90, 3, {"window": (300, 5)}),
    "one-pass": (70, 1100, 2, {"window": (1023, 0), "query_offset": 1030}),
    "decode": (1, 900, 2, {"window": (None, 0), "query_offset": 850}),
}
FORMS = [("bfloat16", 64, None), ("float32", 64, None), ("float32", 64, "highest")]
if HAS_GPU:
    FORMS += [("float16", 128, None), ("bfloat16", 256, None), ("bfloat16", 128, "highest")]


def exact(operands, cotangent, visible, scale):
    """out, lse, and the gradients of the operands, in float64."""
    q, k, v, cotangent = (np.asarray(x, np.float64) for x in (*operands, cotangent))
    no_sinks = np.full(q.shape[2], -np.inf)
    return dense(q, k, v, no_sinks, cotangent, np.zeros(q.shape[:3]), visible, scale, None)[:5]


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


@crossed({"dtype, size, precision": FORMS, "shape": SHAPES})
def test_huge_scores(implementation, shape, dtype, size, precision):
    """All keys are alike, so each result is the mean of the visible values at any size of score."""
    queries, keys, heads, options = SHAPES[shape]
    sizes = np.resize([30000, 0, -30000, 1, 0.01, -700], queries * heads)
    q = np.ones((1, queries, heads, size)) * sizes.reshape(queries, heads, 1)
    k = np.broadcast_to(30000 + 1000 * random(0, size), (1, keys, 1, size))
    operands = [x.astype(jax.numpy.dtype(dtype)) for x in (q, k, random(1, k.shape))]
    cotangent = random(2, q.shape, dtype, 2**-6)
    attend = functools.partial(
        jax_ops.sliding_window_attention,
        **options,
        scale=0.11,
        return_residual=True,
        precision=precision,
        implementation=implementation,
    )
    out, lse, _, *gradients = exact(
        operands, cotangent, visibility(1, queries, keys, **options), 0.11
    )
    tolerance = 1e-2 if dtype == "bfloat16" else 1e-4 if precision else 2e-3
    cotangents = cotangent, np.zeros(lse.shape, np.float32)
    for results in results_on(implementation, with_gradients(attend), operands, cotangents):
        assert np.isfinite(results[2]).all()  # The queries' gradient is 0, less rounding errors.
        for got, want in zip((*results[:2], *results[3:]), (out, lse, *gradients), strict=True):
            assert relative_error(got, want) <= tolerance


@pytest.mark.parametrize("precision", [None, "highest"])
def test_huge_scores_in_a_decode_of_several_sequences(precision):
    """The backward pass must find the scores that the forward had, to the bit."""
    q, k, v = (
        random(0, (2, 1, 2, 8), scale=3e4),
        random(1, (2, 1, 1, 8), scale=3e4),
        random(2, (2, 400, 1, 8)),
    )
    options = {"precision": precision, "implementation": "cuda"}
    attend = functools.partial(jax_ops.dot_product_attention, q, k.repeat(400, 1), **options)
    for _, value_grad in results_on("cuda", with_gradients(attend), [v], np.ones_like(q)):
        assert relative_error(value_grad, np.full(v.shape, 2 / 400)) <= 1e-3


@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
def test_scores_that_grow_past_the_size_at_which_rows_are_rebased(kind):
    precision = "highest" if kind == "float32" else None
    check(150, size=16, dtype=kind, precision=precision, spread=20 if precision else 400,
          window=(None, 0), return_residual=True, conditioning=30)  # fmt: skip


@pytest.mark.parametrize(("key_offset", "value_offset"), [(10, 1), (30, 5)])
@pytest.mark.parametrize(
    "shape", [(1, 200, 1, 64), *[(2, 1024, 4, size) for size in (64, 128, 256)] * HAS_GPU], ids=str
)
def test_the_queries_gradient_under_offsets(implementation, shape, key_offset, value_offset):
    q, cotangent = random(0, shape, "bfloat16"), random(1, shape, "bfloat16")
    k, v = (
        (random(seed, shape) + offset).astype(q.dtype)
        for seed, offset in ((2, key_offset), (3, value_offset))
    )
    visible = visibility(shape[0], shape[1], shape[1], (None, 0))
    expected = exact((q, k, v), cotangent, visible, shape[-1] ** -0.5)[2]
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla")
    allowed = relative_error(jax.jit(with_gradients(theirs))((q, k, v), cotangent)[1], expected)
    ours = functools.partial(
        jax_ops.sliding_window_attention,
        window=(None, 0),
        precision="highest",
        implementation=implementation,
    )
    for results in results_on(implementation, with_gradients(ours), (q, k, v), cotangent):
        assert relative_error(results[1], expected) <= 1.02 * allowed  # The two may tie.


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_refined_gradient_with_every_option(size):
    check(
        150, heads=(3, 1), size=size, dtype="float16", precision="highest", window=(70, 3),
        sinks=True, logits_soft_cap=4.0, return_residual=True,
        segment_ids=np.arange(150)[None] // 60 - 1,
    )  # fmt: skip


@pytest.mark.parametrize("cap", [4000.0, 1e7, 1e30])
def test_a_large_cap(cap):
    check(70, dtype="bfloat16", logits_soft_cap=cap)
