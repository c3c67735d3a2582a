"""Attention over rows that are packed with documents."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.bench._case import Case, Function, normal
from jax_ops.bench._peers import import_flash_attention_3, tokamax_from_keys

_SHORTEST = 64


def even_starts(batch: int, tokens: int) -> np.ndarray:
    """Any token is as likely to start a document, one in 1,000."""
    is_first = np.random.default_rng(0).random((batch, tokens)) < 1 / 1000
    is_first[:, 0] = True
    return is_first


def log_uniform_starts(batch: int, tokens: int, longest: int) -> np.ndarray:
    is_first = np.zeros((batch, tokens), bool)
    for seed, row in enumerate(is_first):
        logs = np.random.default_rng(seed).uniform(math.log(_SHORTEST), math.log(longest), tokens)
        ends = np.exp(logs).astype(int).cumsum()
        row[[0, *ends[ends < tokens]]] = True
    return is_first


def packed(case: Case, is_first: np.ndarray, left: int, has_sinks: bool = False) -> Case:
    """Causal, over documents that start at `is_first`. Each peer gets them in its own form."""
    batch, tokens, heads, size = case.operands[0].shape
    position = np.arange(tokens)
    starts = np.maximum.accumulate(np.where(is_first, position, 0), axis=1)
    first_keys = np.maximum(starts, position - left)
    bounds = np.append(np.flatnonzero(is_first), batch * tokens)

    def ours(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> jax.Array:
        *sinks, ids, _, _ = rest
        return case.ours(q, k, v, sinks=sinks[0] if sinks else None, segment_ids=ids, **options)

    def tokamax(q: Any, k: Any, v: Any, _: Any, first_keys: Any, __: Any) -> jax.Array:
        return tokamax_from_keys(first_keys, q, k, v)

    def flash_attention_3(q: Any, k: Any, v: Any, *rest: Any) -> jax.Array:
        longest = int(np.diff(bounds).max())
        return (
            import_flash_attention_3(q)
            .flash_mha_varlen(
                *(x.reshape(-1, *x.shape[2:]) for x in (q, k, v)),
                rest[-1],
                max_seqlen_q=longest,
                max_seqlen_k=longest,
                is_causal=True,
                window_size=(left, 0) if left < longest else (-1, -1),
            )
            .reshape(q.shape)
        )

    peers: dict[str, Function] = {"XLA": functools.partial(ours, implementation="xla")}
    if not has_sinks:  # Neither of these has them.
        peers |= {"Tokamax": tokamax, "FA3": flash_attention_3}
    floats = [*case.operands, *[normal(3, (heads,), "float32")] * has_sinks]
    integers = (np.cumsum(is_first, axis=1), first_keys, bounds)
    flops = 4 * heads * size * int((position - first_keys + 1).sum())
    return dataclasses.replace(
        case,
        operands=[*floats, *(jnp.asarray(x, jnp.int32) for x in integers)],
        differentiated=len(floats),
        ours=ours,
        peers=peers,
        flops=(flops, 3.5 * flops),
        torch_peers={},
    )
