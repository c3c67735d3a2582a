"""Attention layers with no window, as `jax.nn` and Flax users have them, and their peers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._attention_documents import log_uniform_starts, packed
from jax_ops.bench._case import Case, Function, arithmetic_of, normal, size_of
from jax_ops.bench._peers import cudnn_directly, import_flash_attention_3, import_tokamax


def layer(
    batch: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: str,
    causal: bool = True,
    padded: bool = False,
    bias: bool = False,
    dense_mask: bool = False,
    dropout: float = 0.0,
    value_dim: int = 0,
    documents: int = 0,
) -> Case:
    q = normal(0, (batch, tokens, heads, head_dim), dtype)
    value_dim = value_dim or head_dim
    k = normal(1, (batch, tokens, kv_heads, head_dim), dtype)
    v = normal(2, (batch, tokens, kv_heads, value_dim), dtype)
    lengths = np.random.default_rng(0).integers(
        tokens // 8 if padded else tokens, tokens + 1, batch
    )
    extras = {}
    if bias:
        extras["bias"] = normal(3, (1, heads, tokens, tokens), dtype)
    if dense_mask:
        extras["mask"] = jnp.tile(jnp.tri(tokens, dtype=bool), (batch, 1, 1, 1))
    if padded:
        extras |= dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths"], jnp.int32(lengths))

    def positional(function: Function, **options: Any) -> Function:
        def call(*arrays: jax.Array, **rest: Any) -> jax.Array:
            named = dict(zip(extras, arrays[3:], strict=True)) | rest
            return function(*arrays[:3], **named, is_causal=causal and not dense_mask, **options)

        return call

    ours: Function = (
        jax_ops.flax.dot_product_attention if dense_mask else jax_ops.dot_product_attention
    )
    if dropout:
        ours = functools.partial(ours, dropout_rate=dropout, dropout_rng=jax.random.key(0))
    if dropout or value_dim != head_dim:  # jax.nn takes neither.
        peers = {
            "XLA": positional(ours, implementation="xla"),
            "cuDNN": positional(cudnn_directly, rate=dropout),
        }
    else:
        peers = {
            "XLA": positional(jax.nn.dot_product_attention),
            "cuDNN": positional(jax.nn.dot_product_attention, implementation="cudnn"),
        }
    if not dropout:
        peers["Tokamax"] = positional(_tokamax)
    if not (dropout or extras):
        peers["FA3"] = positional(_flash_attention_3)
    pairs = int((lengths * (lengths + 1) // 2 if causal else lengths**2).sum())
    flops = 2 * heads * (head_dim + value_dim) * pairs
    moved = (size_of(q, k, v) + size_of(q) * value_dim / head_dim) * lengths.mean() / tokens
    case = Case(
        (q, k, v, *extras.values()),
        3 + bias,
        positional(ours),
        peers,
        (moved, 3 * moved),
        (flops, 3.5 * flops),
        arithmetic_of(dtype),
        weak_peers=["XLA"] * (head_dim <= 256),  # No other takes larger heads.
        random_peers=["cuDNN"] * bool(dropout),
    )
    return packed(case, log_uniform_starts(batch, tokens, documents), tokens) if documents else case


def _flash_attention_3(*qkv: jax.Array, is_causal: bool) -> jax.Array:
    return import_flash_attention_3(qkv[0]).flash_mha(*qkv, is_causal=is_causal)


def _tokamax(*qkv: jax.Array, **options: Any) -> jax.Array:
    return import_tokamax().dot_product_attention(*qkv, **options, implementation="mosaic")
