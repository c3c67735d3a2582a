"""Attention workloads and their peers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._attention_documents import even_starts, packed
from jax_ops.bench._attention_layers import layer
from jax_ops.bench._attention_portable import portable
from jax_ops.bench._attention_share import share
from jax_ops.bench._case import Case, Function, Unsupported, arithmetic_of, normal, size_of
from jax_ops.bench._peers import import_flash_attention_3, import_tokamax


def _plain(
    batch: int, tokens: int, heads: int, kv_heads: int, head_dim: int, window: list[int], dtype: str
) -> Case:
    q = normal(0, (batch, tokens, heads, head_dim), dtype)
    k, v = (normal(seed, (batch, tokens, kv_heads, head_dim), dtype) for seed in (1, 2))
    left, right = window
    position = np.arange(tokens)
    pairs = int(
        (np.minimum(position + right, tokens - 1) - np.maximum(position - left, 0) + 1).sum()
    )
    flops = 4 * batch * heads * head_dim * pairs
    ours = functools.partial(jax_ops.sliding_window_attention, window=(left, right))
    return Case(
        (q, k, v),
        3,
        ours,
        {
            "XLA": functools.partial(ours, implementation="xla"),
            "cuDNN": functools.partial(_cudnn, left, right),
            "Tokamax": functools.partial(_tokamax, left, right),
            "FA3": functools.partial(_flash_attention_3, left, right),
        },
        (size_of(q, k, v, q), 3 * size_of(q, k, v, q)),
        (flops, 3.5 * flops),
        arithmetic_of(dtype),
        {"Flex": functools.partial(_flex, left, right, tokens)},
        weak_peers=["XLA"],
    )


def attention(form: str = "plain", options: Sequence[str] = (), **shape: Any) -> Case:
    """The other forms do the plain one's work with options that few peers have."""
    case = _plain(**shape) if "window" in shape else layer(**shape)
    if form == "plain":
        return case
    if form == "portable":
        return portable(case, options, shape)
    q, k, v = case.operands
    tokens = q.shape[1]
    left, right = shape["window"]
    if form == "packed":
        ours = functools.partial(jax_ops.packed_sliding_window_attention, window=(left, right))
        peers = {name: functools.partial(_unpacked, peer) for name, peer in case.peers.items()}
        return dataclasses.replace(
            case,
            operands=[jnp.stack([q, k, v], 2)],
            differentiated=1,
            ours=ours,
            peers=peers,
            torch_peers={},
        )
    if form == "capped":
        capped = {
            name: functools.partial(function, logits_soft_cap=50.0)
            for name, function in {**case.peers, "ours": case.ours}.items()
            if name not in ("cuDNN", "FA3")
        }
        return dataclasses.replace(case, ours=capped.pop("ours"), peers=capped, torch_peers={})
    if form in ("documents", "sinks-documents"):
        return packed(case, even_starts(*q.shape[:2]), left, has_sinks=form == "sinks-documents")
    if form == "share":
        return share(case, (left, right), options)
    if form == "sharded-decode":
        return _sharded_decode(case, left)

    def decode(q: Any, k: Any, v: Any, position: Any, **rest: Any) -> jax.Array:
        return case.ours(q, k, v, query_offset=position, **rest)

    def sliced(q: Any, k: Any, v: Any, position: Any) -> jax.Array:
        window = (jax.lax.dynamic_slice_in_dim(x, position - left, left + 1, 1) for x in (k, v))
        return jax.nn.dot_product_attention(q, *window, implementation="cudnn")

    forms: dict[str, Function] = {
        "XLA": functools.partial(decode, implementation="xla"),
        "cuDNN": sliced,
    }
    moved = size_of(k, v) * (left + 1) / tokens
    return Case(
        [q[:, :1], k, v, jnp.int32(tokens - 100)],
        0,
        decode,
        forms,
        (moved, 0),
        weak_peers=case.weak_peers,
    )


def _sharded_decode(case: Case, left: int) -> Case:
    """Each GPU has the workload's batch. The peer is our call on one GPU's share at a time."""
    q, k, v = case.operands
    tokens = q.shape[1]
    mesh = jax.sharding.Mesh(jax.local_devices(), ("batch",))
    spec = jax.sharding.PartitionSpec("batch")
    operands = [
        jax.device_put(jnp.concatenate([x] * mesh.size), jax.sharding.NamedSharding(mesh, spec))
        for x in (q[:, :1], k, v)
    ]
    ours = functools.partial(case.ours, query_offset=tokens - 100)
    peers = {"shard_map": jax.shard_map(ours, mesh=mesh, in_specs=spec, out_specs=spec)}
    moved = size_of(*operands[1:]) * (left + 1) / tokens
    return Case(operands, 0, ours, peers, (moved, 0), weak_peers=[*peers])


def _unpacked(peer: Function, qkv: jax.Array) -> jax.Array:
    return peer(*jnp.unstack(qkv, axis=2))


def _cudnn(left: int, right: int, *qkv: jax.Array) -> jax.Array:
    if right:
        raise Unsupported("a two-sided window")
    # Without is_causal it would also look ahead.
    return jax.nn.dot_product_attention(
        *qkv, is_causal=True, local_window_size=(left, 0), implementation="cudnn"
    )


def _tokamax(left: int, right: int, *qkv: jax.Array, **options: Any) -> jax.Array:
    return import_tokamax().dot_product_attention(
        *qkv,
        is_causal=right == 0,
        local_window_size=(left, right),
        implementation="mosaic",
        **options,
    )


def _flash_attention_3(left: int, right: int, *qkv: jax.Array) -> jax.Array:
    return import_flash_attention_3(qkv[0]).flash_mha(
        *qkv, is_causal=right == 0, window_size=(left, right)
    )


def _flex(left: int, right: int, tokens: int) -> Function:
    import torch
    from torch.nn.attention import flex_attention as flex

    def visible(_: Any, __: Any, query: Any, key: Any) -> Any:
        return (query - left <= key) & (key <= query + right)

    mask = flex.create_block_mask(visible, None, None, tokens, tokens)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda *qkv: compiled(
        *(x.transpose(1, 2) for x in qkv), block_mask=mask, enable_gqa=True
    ).transpose(1, 2)
