"""The definition in plain `jax.numpy`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import leading_spec, leave_to_compiler, shard_alike
from jax_ops._core.sums import divide_or_zero, rescale, sigmoid
from jax_ops._core.symbolic import is_static
from jax_ops._ensemble.arguments import Operands, Options

_LAST_POSITION = 2**32 - 1


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    """The weighted sum, or the means if there are no weights."""
    logits, lengths, offsets, weights = shard_alike(operands, operands.logits.ndim - 1)
    means = _over_batch(_means, logits, lengths, *([] if offsets is None else [offsets]))
    if weights is None:
        return means
    if options.normalize:  # Dividing last, so that the two sums round alike.
        weights = rescale(jnp.where(lengths > 0, weights, 0), -1)
        total = divide_or_zero(weighted_sum(means, lengths, weights), weights.sum(-1))
    else:
        total = weighted_sum(means, lengths, weights)
    return finish(options, 2 * total if options.signed else total, weights)


def _over_batch(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Maps a function of vectors over leading axes that broadcast."""
    batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    for _ in batch:
        function = jax.vmap(function)

    def run(arrays: tuple[jax.Array, ...]) -> jax.Array:
        return function(*(jnp.broadcast_to(x, batch + x.shape[-1:]) for x in arrays))

    joined = functools.reduce(jnp.add, (x.sum(-1) for x in arrays))  # Only for its sharding.
    return leave_to_compiler(run, arrays, leading_spec(joined, len(batch)))


def effective_weights(options: Options, lengths: jax.Array, weights: jax.Array) -> jax.Array:
    """The derivative of the result by each mean."""
    if options.normalize:
        weights = rescale(jnp.where(lengths > 0, weights, 0), -1)
        total = weights.sum(-1, keepdims=True)
        fixed = jax.lax.stop_gradient(total)
        # The factor is 1. Through it, the total's gradient is summed first and divided once.
        weights = divide_or_zero(weights, fixed) / (1 + divide_or_zero(total - fixed, fixed))
    return 2 * weights if options.signed else weights


def weighted_sum(means: jax.Array, lengths: jax.Array, weights: jax.Array) -> jax.Array:
    return (jnp.where(lengths > 0, weights, 0) * means).sum(-1)


def finish(options: Options, total: jax.Array, weights: jax.Array) -> jax.Array:
    total = total - 1 if options.signed else total
    if not options.normalize:
        return total
    return _at_most_one(total, where=(weights >= 0).all(-1))


def _at_most_one(probability: jax.Array, where: jax.Array | bool = True) -> jax.Array:
    """Takes off what rounding added, and leaves the gradient as it is."""
    excess = jnp.where(where, jnp.maximum(probability - 1, 0), 0)
    return probability - jax.lax.stop_gradient(excess)


def _locate(
    size: int, lengths: jax.Array, offsets: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each segment's unsigned begin and end, both 0 if it has no logits, and its validity."""
    # Given constants, the compiler would work out all that follows itself, and slowly.
    lengths, offsets = jax.lax.optimization_barrier((lengths, offsets))
    counts = jnp.maximum(lengths, 0).astype(jnp.uint32)
    last = jnp.uint32(_LAST_POSITION)
    if offsets is None:
        ends = counts.cumsum(dtype=jnp.uint32)
        ends = jnp.where((ends < counts).cumsum() > 0, last, ends)  # From where the sum wraps.
    else:
        ends = jnp.where(offsets < 0, last, offsets.astype(jnp.uint32) + counts)
    most = jnp.uint32(min(size, _LAST_POSITION - 1) if is_static(size) else size)
    inside = (counts > 0) & (ends <= most)
    return jnp.where(inside, ends - counts, 0), jnp.where(inside, ends, 0), inside | (counts == 0)


def _divide(sums: jax.Array, lengths: jax.Array, valid: jax.Array) -> jax.Array:
    means = _at_most_one(sums / jnp.maximum(lengths, 1).astype(sums.dtype))
    return jnp.where(valid, means, jnp.nan)


def _means(logits: jax.Array, lengths: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
    size = logits.shape[0]
    begin, end, valid = _locate(size, lengths, offsets)
    # A logit that no model owns may hold anything, and still has the gradient 0.
    owners = jnp.zeros(size + 1, jnp.int32).at[begin].add(1).at[end].add(-1).cumsum()[:size]
    values = sigmoid(jnp.where(owners > 0, logits.astype(sum_type(logits)), 0))
    if is_static(size):
        return _divide(_pyramid_sums(values, begin, end), lengths, valid)
    sums = _range_sums(jnp.pad(values, (1, 0)), begin.astype(jnp.int32), end.astype(jnp.int32))
    return _divide(sums, lengths, valid)


def _pyramid_sums(values: jax.Array, begin: jax.Array, end: jax.Array) -> jax.Array:
    """Sums each segment from a pyramid of pairwise sums: no drift, no cancellation, any overlap.

    At each level a segment takes the ends of its range that have no partner inside it.
    """
    levels = [values]
    while (pairs := len(levels[-1]) // 2) > 0:
        levels.append(levels[-1][: 2 * pairs].reshape(pairs, 2).sum(1))
    height = np.arange(len(levels), dtype=np.uint32)[:, None]
    begin, end = (begin >> height) + (begin & ((1 << height) - 1) != 0), end >> height
    taken = (begin < end) & (jnp.stack([begin, end]) % 2 == 1)
    places = jnp.stack([begin, end - 1])
    # Each gather costs compile time, so the upper levels share one. The lowest is too long to copy.
    starts = np.cumsum([0, *map(len, levels[1:])], dtype=np.uint32)[:-1, None]
    parts = [(values, places[:, :1], taken[:, :1])] if len(values) else []
    if len(levels) > 1:
        parts.append((jnp.concatenate(levels[1:]), places[:, 1:] + starts, taken[:, 1:]))
    sums = (jnp.where(used, x.at[at].get(mode="clip"), 0).sum((0, 1)) for x, at, used in parts)
    return sum(sums, jnp.zeros(begin.shape[1:], values.dtype))


def _range_sums(values: jax.Array, first: jax.Array, last: jax.Array) -> jax.Array:
    """The sums of `values[first + 1 : last + 1]`, with no subtraction to cancel or to spread NaN.

    At the highest bit where `first` and `last` differ, they lie in neighbouring aligned blocks. The
    range is then the end of one block and the start of the next. The length may be symbolic.
    """
    size = values.shape[0]
    places = jnp.arange(size, dtype=jnp.int32)
    level_of_range = 31 - jax.lax.clz(first ^ last)

    def double(carry: list[jax.Array], level: jax.Array) -> tuple[list[jax.Array], None]:
        # For each place: the sum of its block, of the part up to and including it, and of the rest.
        totals, up_to, after, sums = carry
        both = after[first] + up_to[last]
        width = 1 << level
        is_second = places & width != 0
        before = jnp.where(is_second, jnp.roll(totals, width), 0)
        beyond = jnp.where(is_second, 0, jnp.roll(totals, -width))
        # The last block may be short, so that a place has no partner in it.
        is_short = places >= size - width
        reaches_last = (places | (width - 1)) < size - 1
        beyond = jnp.where(is_short, jnp.where(reaches_last & ~is_second, totals[-1], 0), beyond)
        sums = jnp.where(level_of_range == level, both, sums)
        return [totals + before + beyond, up_to + before, after + beyond, sums], None

    carry = [values, values, jnp.zeros_like(values), jnp.zeros_like(values, shape=first.shape)]
    return jax.lax.scan(double, carry, jnp.arange(31, dtype=jnp.int32))[0][-1]
