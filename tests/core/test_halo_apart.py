"""A divided sequence whose shares are not copied: the queries that reach a halo are done apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import dense, visibility
from harness import assert_accurate, crossed, lowered_for_a_gpu, random
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import SHARDED, Divided, collectives, cpu_mesh
from operator_table import assert_trees_close
from test_split import ATTENTION, QKV, SEQUENCE, WAYS, _halo

from jax_ops import dot_product_attention, sliding_window_attention
from jax_ops._attention import shares
from jax_ops.bench import _attention_share

DOCUMENTS = np.array([[0] * 7 + [1] * 10 + [2] * 12 + [-1] * 3])


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(shares, "_LAUNCH_BYTES", -np.inf)
    jax.clear_caches()
    yield
    jax.clear_caches()


def _every_row_option(offset, q, k, v, sinks, scale, ids, start, **rest):
    options = {"local_window_size": (2, 2), "query_offset": offset, "return_residual": True}
    options |= {"dropout_rate": 0.3, "dropout_rng": jax.random.key(1), "logits_soft_cap": 3.0}
    ranges = start, start + 4
    return dot_product_attention(
        q, k, v, sinks=sinks, scale=scale, segment_ids=ids, key_ranges=ranges, **options, **rest
    )


def _with_options(offset):
    operands = [
        *[((1, *shape[1:-1], 3), P(None, "x")) for shape, _ in QKV],
        *[((4,), P()), ((), P())],
        *[(DOCUMENTS, P(None, "x")), (np.arange(32) - 1, P("x"))],
    ]
    return Divided(functools.partial(_every_row_option, offset), operands, P(None, "x"))


# With the bytes that travel, and how many calls the ends take.
APART = {
    "causal": (ATTENTION["window"][0], _halo(3), 1),
    "ahead": (
        Divided(functools.partial(sliding_window_attention, window=(0, 4)), QKV, SEQUENCE),
        _halo(4),
        1,
    ),
    "options": (_with_options(1), sorted([4, 12, *_halo(1, 3, sizes=(24, 24))]), 2),
    "equal ends": (_with_options(0), sorted([8, 8, *_halo(2, 2, sizes=(24, 24))]), 1),
}


@crossed({"name": APART, "way": WAYS})
def test_a_share_need_not_be_joined_to_its_halo(name, way):
    call, traffic, ends = APART[name]
    program = call.check(way)
    assert collectives(program)["collective-permute"] == traffic
    assert set(collectives(program)) <= {"collective-permute", "all-reduce"}
    assert program.count('target="jax_ops_attention_forward') == (1 + ends if SHARDED else 0)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("size", "window"),
    [(64, (60, 9)), (64, (64, 64)), (128, (200, 0)), (256, (520, 0)), (64, (1030, 0))],
)
def test_each_backward_kernel_leaves_out_the_replaced_rows(size, window):
    """On one device, whose neighbours hold the same as it does."""
    (before, after), tokens = window, 2 * sum(window) + 9
    *qkv, cotangent = (
        random(i, (1, tokens, heads, size), "bfloat16") for i, heads in enumerate((2, 1, 1, 2))
    )
    places = np.arange(-before, tokens + after) % tokens
    visible = visibility(1, tokens, len(places), window, before)

    def oracle(q, k, v, out_grad):
        rest = np.full(2, -np.inf), out_grad, np.zeros(q.shape[:3]), visible, size**-0.5, None
        out, _, query_grad, *with_halo, _, _ = dense(q, k[:, places], v[:, places], *rest)
        sums = [np.zeros_like(k), np.zeros_like(v)]
        for total, terms in zip(sums, with_halo, strict=True):
            np.add.at(total[0], places, terms[0])
        return out, query_grad, *sums

    attend = functools.partial(_attention_share.attend, local_window_size=window)
    traced = jax.jit(functools.partial(attend, implementation="cuda")).trace(*qkv)
    assert lowered_for_a_gpu(traced).count("@jax_ops_attention") == 2 + (after not in (0, before))
    assert_accurate(attend, oracle, qkv, cotangent)


def test_second_derivatives_and_vmap_of_a_share_apart_from_its_halo():
    def curvature(x, **options):
        def loss(x):
            return jnp.sin(sliding_window_attention(x, x, x, window=(2, 1), **options)).sum()

        return jax.vmap(jax.grad(lambda x: jnp.square(jax.grad(loss)(x)).sum()))(x)

    x = random(0, (2, 32, 2, 4), scale=0.7)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(curvature, implementation="xla"))(x)
        with jax.set_mesh(cpu_mesh(AxisType.Auto, x=4)):
            divided = jax.jit(functools.partial(curvature, axis_name="x", implementation=SHARDED))
            assert_trees_close(jax.device_get(divided(x)), expected)
