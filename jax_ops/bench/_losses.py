"""Loss workloads and their peers."""

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench._case import Case, normal, size_of


def kl_div(rows: int, classes: int, dtype: str) -> Case:
    @jax.jit
    def make_operands() -> tuple[jax.Array, jax.Array]:
        student, teacher = (normal(seed, (rows, classes), "float32") for seed in (0, 1))
        return jax.nn.log_softmax(student).astype(dtype), jax.nn.softmax(teacher).astype(dtype)

    def plain(x: jax.Array, t: jax.Array) -> jax.Array:
        x, t = x.astype(jnp.float32), t.astype(jnp.float32)
        return (t * (jnp.log(jnp.maximum(t, 1e-10)) - x)).sum() / rows

    x, t = make_operands()
    return Case((x, t), 1, jax_ops.kl_div, {"XLA": plain}, (size_of(x, t), size_of(x, t, x)))
