"""Which attention weights are dropped.

Threefry gives each query row and each key an odd seed, from the caller's key and their indices. The
high bits of their 32-bit product then decide a pair, here and in `cuda/attention/pairs.cuh`. That
is multiply-shift hashing: any one row's pairs are independent, and so are any one key's.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike

from jax_ops._attention.arguments import Operands
from jax_ops._core import checks
from jax_ops._core.sharding import vary_together
from jax_ops._core.split import Split

_Words = list[jax.Array]
# Odd, and so large that no sequence's key is one that a caller would count up to.
_SEQUENCE_STEP = np.uint32(0x9E3779B9)


def with_dropout(
    split: Split,
    operands: Operands,
    rate: ArrayLike,
    rng: jax.Array | None,
    *,
    broadcast: bool = False,
) -> Operands:
    """With `broadcast`, all sequences and heads have one pattern."""
    if checks.is_concrete(rate):
        if not 0 <= np.float32(checks.real("dropout_rate", rate, np.float32)) < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
        if rate == 0:
            return operands
    x = checks.array("dropout_rate", rate)
    if x.ndim or jnp.iscomplexobj(x):
        raise TypeError(f"dropout_rate must be a real scalar, got {jax.typeof(x)}")
    if rng is None:
        raise ValueError("dropout_rng is required with a dropout_rate that may be above 0")
    query, key = operands.heads[0], operands.heads[-1]
    shape = (*query.shape[:-1], key.shape[-3])
    return operands._replace(**_seed(split, shape, broadcast, x, _key_words(rng)))


def factors(rate: jax.Array, row_seeds: jax.Array, key_seeds: jax.Array) -> jax.Array:
    """What dropout multiplies each weight by. The seeds broadcast against each other."""
    is_kept = (row_seeds * key_seeds).view(jnp.uint32) >= (rate * 2.0**32).astype(jnp.uint32)
    return is_kept / (1 - rate)


def _key_words(rng: jax.Array) -> jax.Array:
    try:
        words = jax.random.key_data(rng if isinstance(rng, jax.Array) else jnp.asarray(rng))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"dropout_rng must be a JAX random key, got {type(rng).__name__}"
        ) from error
    if words.ndim != 1:
        raise ValueError(f"dropout_rng must be a single key, got shape {words.shape[:-1]}")
    return words


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _seed(
    split: Split, shape: tuple[int, ...], broadcast: bool, rate: jax.Array, words: jax.Array
) -> dict[str, jax.Array]:
    *batch, queries, kv_heads, group, keys = shape

    def index(*sizes: int) -> jax.Array:
        return jnp.arange(math.prod(sizes), dtype=jnp.uint32).reshape(sizes)

    # Or XLA would repeat the caller's derivation of the key, in a launch for each use of a word.
    words = jax.lax.optimization_barrier(words)
    key, *others = map(list, jnp.pad(words, (0, len(words) % 2)).reshape(-1, 2))
    for other in others:  # Some kinds of key are longer.
        key = _threefry(other, key)

    # One call each, because XLA would give every link of a chain a launch of its own.
    def draw(sequence: jax.Array, head: ArrayLike, position: jax.Array) -> jax.Array:
        own_key = [key[0] + (sequence + 1) * _SEQUENCE_STEP, key[1]]
        return (_threefry(own_key, [jnp.asarray(head), position])[0] | 1).view(jnp.int32)

    sequence = index(*batch, 1) * (not broadcast)
    head = index(kv_heads, 1, group) * (not broadcast)
    position = index(queries, 1) + jnp.uint32(split.start(queries))
    rate = jax.lax.stop_gradient(rate.astype(jnp.float32))
    return {
        "dropout_rate": jnp.broadcast_to(jnp.where((rate >= 0) & (rate < 1), rate, jnp.nan), batch),
        "row_seeds": draw(sequence[..., None, None], head + 1, position),
        "key_seeds": draw(sequence, np.uint32(0), index(split.whole(keys))),
    }


def _threefry(key: _Words, counter: _Words) -> _Words:
    return threefry2x32_p.bind(*vary_together(jnp.broadcast_arrays(*key, *counter)))
