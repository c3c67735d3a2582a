"""Arrays of more than 2^31 elements. These need a GPU with 16 GB free."""

import jax
import jax.numpy as jnp
import pytest
from harness import HAS_GPU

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


def test_distillation():
    @jax.jit
    def run():
        student, teacher = (
            jnp.tile(f(jnp.arange(131072.0)).astype(jnp.bfloat16), (16400, 1))
            for f in (jnp.sin, jnp.cos)
        )
        rows, pullback = jax.vjp(
            lambda s: jax_ops.distillation_loss(
                s, teacher, reduction="none", implementation="cuda"
            ),
            student,
        )
        gradient = pullback(jnp.ones_like(rows))[0]
        return (
            (rows == rows[0]).all(),
            (gradient[-1] == gradient[0]).all(),
            rows[0] > 0,
            gradient[0].any(),
        )

    assert all(run())


def test_avg_pool3d():
    @jax.jit
    def run():
        channel = jnp.sin(jnp.arange(256.0**3)).astype(jnp.bfloat16).reshape(256, 256, 256)
        x = jnp.broadcast_to(channel, (1, 130, *channel.shape))
        y, pullback = jax.vjp(lambda x: jax_ops.avg_pool3d(x, 3, 2, 1, implementation="cuda"), x)
        return [(a[0, 129] == a[0, 0]).all() & a[0, 0].any() for a in (y, pullback(y)[0])]

    assert all(run())
