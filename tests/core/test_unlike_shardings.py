"""Operands that an Explicit mesh divides in different ways give what one device gives."""

import functools

import numpy as np
import pytest
from harness import crossed, random
from jax.sharding import PartitionSpec as P
from meshes import SHARDED, Divided
from test_split import IDS, ROWS, _distil, _every_option, _top_k

import jax_ops
from jax_ops import avg_pool, dot_product_attention


def _ensemble(logits, weights, lengths, offsets=None, axis_name=None, **rest):
    return jax_ops.ensemble_reduce(
        logits, lengths, weights, offsets=offsets, normalize=True, **rest
    )


def _layers(*operands, axis_name=None, **rest):
    return jax_ops.batch_fc(*operands, **rest)


def _paged(*operands, axis_name=None, **rest):
    return jax_ops.paged_attention(*operands, **rest)


def _by_head(q, kv, bias, mask, sinks, **rest):
    return dot_product_attention(q, kv, kv, bias, mask, sinks=sinks, **rest)


def _hiding(q, start, end, query_ids, key_ids, lengths, **rest):
    hidden = {"key_ranges": (start, end), "segment_ids": (query_ids, key_ids)}
    return dot_product_attention(q, q, q, key_value_seq_lengths=lengths, **hidden, **rest)


def _decoding(q, cache, lengths, **rest):
    return dot_product_attention(q, cache, cache, key_value_seq_lengths=lengths, **rest)


_GRID, _ACROSS, _OTHER = np.arange(16).reshape(4, 4), P("x", "data"), P(None, "data")
_BY_ROW = (4, 4, 8), ROWS
UNLIKE = {
    "labels": (_every_option, [_BY_ROW, (_GRID % 8, _ACROSS), ((4, 4), _OTHER)]),
    "teacher": (
        functools.partial(_distil, beta=0.3),
        [_BY_ROW, ((4, 4, 8), P("x", None, "data")), (_GRID % 8, _OTHER)],
    ),
    "list": (
        _top_k,
        [
            ((4, 4, 8), P()),
            (np.full((4, 4, 2), -2, np.float32), P("x", None, "data")),
            (_GRID[..., None] % 5 + np.arange(2), _OTHER),
            (_GRID % 8, ROWS),
        ],
    ),
    "ensemble": (_ensemble, [((4, 8), ROWS), ((4, 4), _ACROSS), (np.array([1, 3, 2, 2]), ROWS)]),
    "weights": (
        _ensemble,
        [((4, 8), ROWS), (abs(random(1, (4, 2))), P()), (np.array([3, 5]), P())],
    ),
    # The weights' slots lie along the mesh axis of the instances, which their gradient sums over.
    "slots": (
        _layers,
        [((8, 8, 8), P("data", "x")), ((8, 8, 8), P("x", None, "data")), ((8, 8), ROWS)],
    ),
    "inside-a-page": (
        _paged,
        [
            (random(0, (4, 2, 4, 8)), P("x")),
            (random(1, (4, 16, 2, 8)), P(None, ("data", "x"))),
            (random(2, (4, 16, 2, 8)), _OTHER),
            *[(_GRID[:, :2] % 3, ROWS), (np.array([2, 11, 20, 32]), P("x"))],
        ],
    ),
    "pooled": (
        functools.partial(avg_pool, kernel_size=(2, 2)),
        [((2, 2, 4, 4), P("data", None, None, "x"))],
    ),
    # No result's batch is divided, but the weights' is.
    "offsets": (
        _ensemble,
        [((4, 8), P(None, "x")), ((4, 2), ROWS), (np.array([2, 3]), P()), (np.array([0, 4]), ROWS)],
    ),
    # Two batch axes that stay whole, and that a scalar shares.
    "whole": (
        functools.partial(_distil, beta=0.3),
        [((2, 3, 8), P())] * 2 + [(IDS[..., 0] % 8, P())],
    ),
    "heads": (
        _by_head,
        [
            *[((2, 3, 4, 4), ROWS), ((2, 3, 2, 4), ROWS), ((4, 3, 3), P("x"))],
            *[(random(3, (4, 3, 3)) > -1, P("x")), ((4,), P("x"))],
        ],
    ),
    "head-size": (
        _by_head,
        [
            *[((4, 8, 4, 8), P(None, None, "x", "data")), ((4, 8, 2, 8), P()), ((4, 8, 8), P())],
            *[(random(3, (4, 4, 8, 8)) > 0.5, _ACROSS), ((4,), P())],
        ],
    ),
    "attention": (
        _hiding,
        [
            ((4, 4, 2, 4), ROWS),
            *[(_GRID % 2, _ACROSS), (_GRID % 3 + 2, _OTHER)],
            *[(_GRID // 3, _OTHER), (_GRID // 3, ROWS), (np.array([4, 3, 2, 4]), P("x"))],
        ],
    ),
    "decoding": (
        _decoding,
        [((4, 1, 2, 4), ROWS), ((4, 6, 2, 4), ROWS), (np.array([4, 0, 2, 6]), P("x"))],
    ),
}


@pytest.mark.parametrize("implementation", [SHARDED, "xla"])
@pytest.mark.parametrize("name", UNLIKE)
def test_other_operands_need_not_be_sharded_as_the_first_is(name, implementation):
    Divided(*UNLIKE[name], None).check("explicit", implementation)


@pytest.mark.parametrize("by_head", [P(None, None, "x"), P()], ids=str)
def test_sinks_and_a_bias_may_divide_the_heads_in_their_own_way(by_head):
    def attend(q, k, v, bias, sinks, scale, **rest):
        return dot_product_attention(q, k, v, bias, sinks=sinks, scale=scale, **rest)

    heads = [((2, 6, 4, 4), by_head)] * 3
    operands = [*heads, ((4, 6, 1), P("x")), ((4,), P("data")), ((), P())]
    Divided(attend, operands, by_head).check("explicit")


@crossed({"reduction": ["none", "row", "sum"], "shape": [(4, 8), (8,)]})
def test_the_operands_of_kl_div_need_not_be_sharded_alike(reduction, shape):
    def loss(x, t, axis_name=None, **rest):
        return jax_ops.kl_div(x, t, reduction=reduction, log_target=True, **rest)

    Divided(loss, [((4, 8), P("data", "x")), (shape, P("data"))], None).check("explicit", None)
