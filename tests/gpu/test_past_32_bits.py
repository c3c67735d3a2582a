"""Arrays of more than 2^31 elements. These need a GPU with 40 GB free.

Also more batch elements than a grid's second axis could count.
"""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from harness import HAS_GPU
from operator_table import OPERATORS, assert_trees_close, train

import jax_ops

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def test_kl_div():
    @jax.jit
    def run():
        x = jnp.full((16400, 131072), -2, jnp.bfloat16)
        t = jnp.pad(jnp.ones((1, 1), x.dtype), [(16399, 0), (131000, 71)])
        value, gradient = jax.value_and_grad(jax_ops.kl_div)(
            x, t, reduction="sum", implementation="cuda"
        )
        return value, gradient[-1, 131000], (gradient != 0).sum(1).sum()

    assert run() == (2, -1, 1)


def listed(student, _, **options):
    ids = jnp.tile(jnp.array([131071, 5]), (len(student), 1))
    return jax_ops.top_k_distillation_loss(student, jnp.full(ids.shape, -1.0), ids, **options)


def labelled(student, _, **options):
    return jax_ops.cross_entropy(student, jnp.full(len(student), 131071), **options)


@pytest.mark.parametrize("loss", [jax_ops.distillation_loss, listed, labelled])
def test_losses(loss):
    @jax.jit
    def run():
        student, teacher = (
            jnp.tile(f(jnp.arange(131072.0)).astype(jnp.bfloat16), (16400, 1))
            for f in (jnp.sin, jnp.cos)
        )
        rows, pullback = jax.vjp(
            lambda s: loss(s, teacher, reduction="none", implementation="cuda"), student
        )
        gradient = pullback(jnp.ones_like(rows))[0]
        return (
            (rows == rows[0]).all(),
            (gradient[-1] == gradient[0]).all(),
            rows[0] > 0,
            gradient[0].any(),
        )

    assert all(run())


@pytest.mark.parametrize("cache", [jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (64, 16)], ids=["decode", "prefill"])
def test_paged_attention(cache, queries, group):
    @jax.jit
    def run():
        q, *pages = jax.random.normal(jax.random.key(0), (3, 8, 64, 8, 128), jnp.bfloat16)
        q = q[:2, :queries].repeat(group, 2)
        pages, table = [x.astype(cache) for x in pages], jnp.arange(8).reshape(2, 4)
        pools = [jnp.zeros((33000, 64, 8, 128), cache).at[-8:].set(x) for x in pages]
        attend = functools.partial(jax_ops.paged_attention, lengths=250, implementation="cuda")
        far, near = attend(q, *pools, table + 32992), attend(q, *pages, table)
        return (far == near).all() & near.any()

    assert run()


def test_avg_pool3d():
    @jax.jit
    def run():
        channel = jnp.sin(jnp.arange(256.0**3)).astype(jnp.bfloat16).reshape(256, 256, 256)
        x = jnp.broadcast_to(channel, (1, 130, *channel.shape))
        y, pullback = jax.vjp(lambda x: jax_ops.avg_pool3d(x, 3, 2, 1, implementation="cuda"), x)
        return [(a[0, 129] == a[0, 0]).all() & a[0, 0].any() for a in (y, pullback(y)[0])]

    assert all(run())


def copies(count, *shape):
    one = jnp.sin(jnp.arange(float(math.prod(shape)))).astype(jnp.bfloat16).reshape(shape)
    return jnp.broadcast_to(one, (count, *shape))


def assert_last_copy_is_like_the_first(function, *shapes):
    @jax.jit
    def run():
        y, pullback = jax.vjp(function, *(copies(*shape) for shape in shapes))
        return [(a[-1] == a[0]).all() & a[0].any() for a in (y, *pullback(y))]

    assert all(run())


@pytest.mark.parametrize("size", [64, 128])
def test_attention(size):
    assert_last_copy_is_like_the_first(
        functools.partial(jax_ops.sliding_window_attention, implementation="cuda"),
        (130, 2**19 // size, 32, size),
        *[(130, 2**19 // size, 1, size)] * 2,
    )


@pytest.mark.parametrize("outputs", [3, 8, 16])
def test_batch_fc(outputs):
    assert_last_copy_is_like_the_first(
        functools.partial(jax_ops.batch_fc, implementation="cuda"),
        (130, 2**19, 32),
        (130, 32, outputs),
    )


def test_ensemble():
    assert_last_copy_is_like_the_first(
        lambda x: jax_ops.segment_sigmoid_mean(x, [2**23] * 2, implementation="cuda"), (130, 2**24)
    )


def test_more_than_65535_batch_elements(operator):
    operands = operator.operands(7)
    # Its eight rows each have thousands of models, and their workspace.
    copies = 1_200 if operator is OPERATORS["ensemble-by-traced-offsets"] else 10_000

    @jax.jit
    def run(*operands):
        results = jax.vmap(train(operator.using("cuda")))(
            *(jnp.tile(x, (copies,) + (1,) * (x.ndim - 1)) for x in operands)
        )
        return jax.tree.map(lambda x: x[-7:], results)

    assert_trees_close(run(*operands), jax.jit(jax.vmap(train(operator.using("xla"))))(*operands))
