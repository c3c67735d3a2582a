"""Log-probabilities of `k + 1` outcomes: a list's classes, and all the rest as one."""

import jax
import jax.numpy as jnp

from jax_ops._core.sharding import leading_spec, leave_to_compiler
from jax_ops._core.split import Split


def teacher_outcomes(
    log_probs: jax.Array, ids: jax.Array, classes: int, renormalize: bool
) -> jax.Array:
    listed = jnp.where(ids < 0, -jnp.inf, log_probs)
    # A confident teacher's rest is all in the digits of its first class's logarithm.
    is_first = jnp.arange(ids.shape[-1]) == listed.argmax(-1, keepdims=True)
    shares = jnp.where(is_first, jnp.expm1(listed), jnp.exp(listed))
    rest = jnp.maximum(-shares.sum(-1, keepdims=True), 0)
    # What a list of every class leaves over is rounding.
    has_no_rest = renormalize | ((ids >= 0).sum(-1, keepdims=True) >= classes)
    log_rest = jnp.where(has_no_rest, -jnp.inf, jnp.log(rest))
    outcomes = jnp.concatenate([listed, log_rest], -1)
    # With a rest they add up to 1 as they are, and normalising would only round them.
    return jnp.where(log_rest == -jnp.inf, jax.nn.log_softmax(outcomes), outcomes)


def student_outcomes(split: Split, log_q: jax.Array, ids: jax.Array) -> list[jax.Array]:
    """Also whether each row has an id that is out of range, or repeated."""
    spec = leading_spec(log_q, log_q.ndim - 1)
    return leave_to_compiler(lambda x: _student_outcomes(split, *x), (log_q, ids), [spec, spec])


def _student_outcomes(split: Split, log_q: jax.Array, ids: jax.Array) -> list[jax.Array]:
    places = jnp.where(ids < 0, log_q.shape[-1], ids)
    listed = jnp.take_along_axis(log_q, places, -1, mode="fill", fill_value=0)
    listed = jnp.where(ids < 0, -jnp.inf, split.sum(listed))
    mark = jnp.vectorize(lambda x, at: x.at[at].set(True, mode="drop"), signature="(v),(k)->(v)")
    is_listed = mark(jnp.zeros_like(log_q, bool), places)
    # A sum of its own, since 1 less the list's would lose a tiny rest.
    others = jnp.where(is_listed, -jnp.inf, log_q)
    top = split.max(others.max(-1, keepdims=True))
    is_empty = top == -jnp.inf
    total = split.sum(jnp.exp(others - jnp.where(is_empty, 0, top)).sum(-1, keepdims=True))
    rest = top + jnp.log(jnp.where(is_empty, 1, total))
    found = split.sum(is_listed.sum(-1))
    return [jnp.concatenate([listed, rest], -1), found != (ids >= 0).sum(-1)]
