import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arguments.common import sum_type
from jax_ops._arguments.ensemble import Operands, Options, parse_means, parse_reduce

_LAST_POSITION = 2**32 - 1


def ensemble_reduce(
    logits: ArrayLike,
    lengths: ArrayLike,
    weights: ArrayLike,
    *,
    offsets: ArrayLike | None = None,
    normalize: bool = False,
    signed: bool = False,
) -> jax.Array:
    """`jax_ops.ensemble_reduce` in plain `jax.numpy`."""
    return compute(*parse_reduce(**locals(), implementation="xla"))


def segment_sigmoid_mean(
    logits: ArrayLike, lengths: ArrayLike, *, offsets: ArrayLike | None = None
) -> jax.Array:
    """`jax_ops.segment_sigmoid_mean` in plain `jax.numpy`."""
    return compute(*parse_means(**locals(), implementation="xla"))


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    """The weighted sum, or the means if there are no weights."""
    segments = [operands[name] for name in ("logits", "lengths", "offsets") if name in operands]
    means = over_batch(_means, *segments)
    if "weights" not in operands:
        return means
    weights = effective_weights(options, operands["lengths"], operands["weights"])
    return finish(options, weighted_sum(means, operands["lengths"], weights))


def over_batch(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Maps a function of vectors over leading axes that broadcast."""
    batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    for _ in batch:
        function = jax.vmap(function)
    return function(*(jnp.broadcast_to(x, batch + x.shape[-1:]) for x in arrays))


def effective_weights(options: Options, lengths: jax.Array, weights: jax.Array) -> jax.Array:
    """The derivative of the result by each mean."""
    if options.normalize:
        total = jnp.where(lengths > 0, weights, 0).sum(-1, keepdims=True)
        weights = jnp.where((total == 0) | (lengths <= 0), 0, weights) / jnp.where(
            total == 0, 1, total
        )
    return 2 * weights if options.signed else weights


def weighted_sum(means: jax.Array, lengths: jax.Array, weights: jax.Array) -> jax.Array:
    return (jnp.where(lengths > 0, weights, 0) * means).sum(-1)


def finish(options: Options, total: jax.Array) -> jax.Array:
    return total - 1 if options.signed else total


def locate(
    size: int, lengths: jax.Array, offsets: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each segment's unsigned begin and end, both 0 if it has no logits, and its validity."""
    counts = jnp.maximum(lengths, 0).astype(jnp.uint32)
    last = jnp.uint32(_LAST_POSITION)
    if offsets is None:
        ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, last - a), counts)
    else:
        ends = jnp.where(offsets < 0, last, offsets.astype(jnp.uint32) + counts)
    inside = (counts > 0) & (ends <= jnp.uint32(min(size, _LAST_POSITION - 1)))
    return jnp.where(inside, ends - counts, 0), jnp.where(inside, ends, 0), inside | (counts == 0)


def divide(sums: jax.Array, lengths: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.where(valid, sums / jnp.maximum(lengths, 1).astype(sums.dtype), jnp.nan)


@jax.custom_jvp
def _sigmoid(x: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(x)


# The usual s * (1 - s) rounds to 0 from a logit of 17 on.
_sigmoid.defjvps(lambda tangent, value, x: tangent * value * _sigmoid(-x))


def _means(logits: jax.Array, lengths: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
    """Sums each segment from a pyramid of pairwise sums: no drift, no cancellation, any overlap."""
    size = logits.shape[0]
    begin, end, valid = locate(size, lengths, offsets)
    # A logit that no model owns may hold anything, and still has the gradient 0.
    owners = jnp.zeros(size + 1, jnp.int32).at[begin].add(1).at[end].add(-1).cumsum()[:size]
    level = _sigmoid(jnp.where(owners > 0, logits.astype(sum_type(logits)), 0))
    sums = jnp.zeros(lengths.shape, level.dtype)
    for _ in range(size.bit_length()):
        odd_begin, odd_end = (begin < end) & (begin % 2 == 1), (begin < end) & (end % 2 == 1)
        edges = level.at[jnp.stack([begin, end - 1])].get(mode="clip")
        sums += jnp.where(jnp.stack([odd_begin, odd_end]), edges, 0).sum(0)
        begin, end = (begin + 1) // 2, end // 2
        level = level[: len(level) // 2 * 2].reshape(len(level) // 2, 2).sum(1)
    return divide(sums, lengths, valid)
