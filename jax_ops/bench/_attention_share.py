"""One device's part of a divided sequence, on a single GPU: all of its work but the transfers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_ops._attention import api, arguments
from jax_ops._core.implementation import Implementation
from jax_ops._core.split import Split
from jax_ops.bench._case import Case, Function


class _InnerShare(Split):
    """The second of three devices, whose neighbours hold the same as it does."""

    def start(self, size: int) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.int32(size))

    def _shift(self, x: jax.Array, hops: int) -> jax.Array:
        return jax.lax.optimization_barrier(x)


def attend(
    window: arguments.Window,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    implementation: Implementation = None,
) -> arguments.Result:
    heads = arguments.parse_heads(query, key, value)
    options, operands = arguments.parse(
        heads,
        window=window,
        scale=None,
        logits_soft_cap=None,
        sinks=None,
        segment_ids=None,
        query_offset=None,
        return_residual=False,
        precision=None,
        implementation=implementation,
    )
    split = _InnerShare(("sequence",), 3, is_local=True)
    options = options._replace(split=split, offsets=range(1))
    return api.operator("sliding_window_attention", heads.as_given(), options, operands)


def share(case: Case, window: arguments.Window) -> Case:
    """The peer is our call on the share alone, whose first queries see fewer keys."""
    on_xla: Function = functools.partial(attend, window, implementation="xla")
    peers = {"XLA": on_xla, "no halo": case.ours}
    return dataclasses.replace(
        case,
        ours=functools.partial(attend, window),
        peers=peers,
        torch_peers={},
        weak_peers=[*peers],
        random_peers=["no halo"],
    )
