"""Decoding workloads and their peers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._case import Case, Function, Unsupported, arithmetic_of, normal
from jax_ops.bench._peers import import_flash_attention_3


def decode(
    batch: int,
    keys: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: str,
    tokens: int = 1,
    left: int | None = None,
    ragged: bool = False,
    as_jax_nn: bool = False,
    page: int = 0,
    cache: str | None = None,
    prefill: bool = False,
    portable: bool = False,
) -> Case:
    """The operands are the queries, the lengths, the page table, the peers' cache, ours, and the
    position of each row's first query.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(keys // 16, keys + 1, batch) if ragged else np.full(batch, keys)
    q = normal(0, (batch, tokens, heads, head_dim), dtype)
    rows = [normal(seed, (batch, keys, kv_heads, head_dim), cache or dtype) for seed in (1, 2)]
    table, own = jnp.zeros((batch, 0), jnp.int32), rows
    if page:
        order = rng.permutation(batch * keys // page)
        table = jnp.asarray(np.argsort(order).reshape(batch, -1), jnp.int32)
        own = [x.reshape(-1, page, kv_heads, head_dim)[order] for x in rows]
    theirs = [x.astype(dtype) for x in (rows if prefill else own)]

    def attend(
        q: Any, lengths: Any, table: Any, k: Any, v: Any, offsets: Any, **options: Any
    ) -> jax.Array:
        if as_jax_nn:
            return jax_ops.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, **options)
        options["window"] = (left, 0)
        if table.size:
            return jax_ops.paged_attention(q, k, v, table, lengths, **options)
        return jax_ops.sliding_window_attention(q, k, v, query_offset=offsets, **options)

    def ours(*operands: Any, **options: Any) -> jax.Array:
        return attend(*operands[:3], *operands[5:], **options)

    peers: dict[str, Function] = {"XLA": functools.partial(ours, implementation="xla")}
    if prefill:
        peers["contiguous"] = lambda *x: attend(x[0], x[1], table[:, :0], x[3], x[4], x[-1])
    else:
        peers["cuDNN"] = functools.partial(_cudnn, left, ragged)
        for splits in _likely_splits(batch * kv_heads):
            peers[f"FA3 in {splits}"] = functools.partial(_flash_attention_3, left, splits)
    reach = keys if left is None else left + 1
    pairs = int(np.minimum(lengths[:, None] - np.arange(tokens), reach).sum())
    read = int(np.minimum(lengths, reach + tokens - 1).sum())
    return Case(
        [q, jnp.int32(lengths), table, *theirs, *own, jnp.int32(lengths - tokens)],
        0,
        ours,
        peers,
        (2 * (read * kv_heads * head_dim * rows[0].itemsize + q.nbytes), 0),
        (4 * heads * head_dim * pairs * prefill, 0),
        arithmetic_of(dtype),
        weak_peers=["XLA", "contiguous"],
        portable=portable,
    )


def _likely_splits(heads: int) -> list[int]:
    """From one wave of blocks on an H100 to a few."""
    return sorted({1, *(min(max(blocks // heads, 1), 128) for blocks in (132, 264, 528, 1584))})


def _cudnn(
    left: int | None, ragged: bool, q: Any, lengths: Any, table: Any, k: Any, v: Any, *_: Any
) -> jax.Array:
    if table.size or q.shape[1] > 1:
        raise Unsupported("pages, or a causal mask that ends at the last key")
    if left is not None and left < k.shape[1] - 1:
        starts = jnp.maximum(lengths - left - 1, 0)
        window = jax.vmap(functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=left + 1))
        k, v, lengths = window(k, starts), window(v, starts), lengths - starts
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths if ragged else None, implementation="cudnn"
    )


def _flash_attention_3(
    left: int | None, splits: int, q: Any, lengths: Any, table: Any, k: Any, v: Any, *_: Any
) -> jax.Array:
    return import_flash_attention_3(q).flash_mha_with_kvcache(
        *(q, k, v),
        cache_seqlens=lengths,
        page_table=table if table.size else None,
        is_causal=True,
        window_size=(-1, -1) if left is None else (left, 0),
        num_splits=splits,
    )
