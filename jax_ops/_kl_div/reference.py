"""The definition in plain `jax.numpy`."""

import functools

import jax
import jax.numpy as jnp

from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import first_claims, leading_spec, leave_to_compiler
from jax_ops._kl_div.arguments import Operands, Options, finish


def terms(options: Options, operands: Operands) -> jax.Array:
    x, t = (array.astype(sum_type(operands.log_predictions)) for array in operands[:2])
    if operands.where is not None:
        t = jnp.where(operands.where, t, -jnp.inf if options.log_target else 0)
    # Absent classes get harmless inputs, not only a zero result: that keeps gradients finite.
    if options.log_target:
        absent = jnp.exp(t) == 0
        log_probability = jnp.where(absent, 0, t)
        probability = jnp.exp(log_probability)
    else:
        absent = t == 0
        probability = jnp.where(absent, 1, t) * jnp.where(t < 0, jnp.nan, 1)
        log_probability = jnp.log(jnp.where(probability > options.eps, probability, options.eps))
    return jnp.where(absent, 0, probability * (log_probability - jnp.where(absent, 0, x)))


def _loss(options: Options, operands: Operands) -> jax.Array:
    values = terms(options, operands)
    if options.reduction == "none":
        return values
    if options.reduction == "row":
        return values.sum(-1)
    return finish(options, values.shape, values.sum() * options.grad_scale)


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    """The operands need not be sharded alike."""
    rank = operands.targets.ndim
    rank = {"none": rank, "row": rank - 1}.get(options.reduction, 0)
    spec = first_claims(*zip(*(leading_spec(x, rank) for x in operands[:2]), strict=True))
    return leave_to_compiler(functools.partial(_loss, options), operands, spec)
