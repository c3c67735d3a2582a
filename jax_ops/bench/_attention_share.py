"""One device's part of a divided sequence, on a single GPU: all of its work but the transfers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops._attention import api, arguments, dropout
from jax_ops._core.split import Split
from jax_ops.bench._attention_documents import even_starts
from jax_ops.bench._case import Case, Function, normal


class _InnerShare(Split):
    """The second of three devices, whose neighbours hold the same as it does."""

    def start(self, size: int) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.int32(size))

    def _shift(self, x: jax.Array, hops: int) -> jax.Array:
        return jax.lax.optimization_barrier(x)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    local_window_size: arguments.Window,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    **given: Any,
) -> arguments.Result:
    """`dot_product_attention` on that device."""
    heads = arguments.parse_heads(query, key, value)
    absent = ("scale", "logits_soft_cap", "sinks", "segment_ids", "query_offset", "precision")
    given = dict.fromkeys([*absent, "implementation"]) | given
    options, operands = arguments.parse(
        heads, window=local_window_size, return_residual=False, **given
    )
    split = _InnerShare(("sequence",), 3, is_local=True)
    options = options._replace(split=split, offsets=range(1))
    operands = dropout.with_dropout(split, operands, dropout_rate, dropout_rng)
    return api.operator("dot_product_attention", heads.as_given(), options, operands)


def share(case: Case, window: arguments.Window, options: Sequence[str]) -> Case:
    """The peer is our call on the share alone, whose first queries see fewer keys."""
    batch, tokens, heads, _ = case.operands[0].shape
    arrays: dict[str, jax.Array] = {}
    settings: dict[str, Any] = {"local_window_size": window}
    if "sinks" in options:
        arrays["sinks"] = normal(3, (heads,), "float32")
    if "documents" in options:
        ids = even_starts(batch, tokens).cumsum(1)
        # The last is the first, which so runs on from the halo.
        arrays["segment_ids"] = jnp.int32((ids - 1) % (ids[:, -1:] - 1).clip(1))
    if "cap" in options:
        settings["logits_soft_cap"] = 50.0
    if "dropout" in options:
        settings |= {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}

    def with_options(function: Function, **rest: Any) -> Function:
        return lambda *x, **more: function(
            *x[:3], **dict(zip(arrays, x[3:], strict=True)), **settings, **rest, **more
        )

    peers = {
        "XLA": with_options(attend, implementation="xla"),
        "no halo": with_options(jax_ops.dot_product_attention),
    }
    return dataclasses.replace(
        case,
        operands=[*case.operands, *arrays.values()],
        differentiated=3 + ("sinks" in arrays),
        ours=with_options(attend),
        peers=peers,
        torch_peers={},
        weak_peers=[*peers],
        random_peers=["no halo"],
    )
