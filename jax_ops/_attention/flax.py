"""The callable that Flax's attention modules take."""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._attention import api, dropout, pairs
from jax_ops._attention.arguments import (
    UNBOUNDED,
    SegmentIds,
    parse,
    parse_heads,
    parse_local_window,
    parse_window,
)
from jax_ops._core import checks
from jax_ops._core.modes import standard_modes
from jax_ops._core.symbolic import is_static


@dataclasses.dataclass(frozen=True, eq=False)
class FlaxAttention:
    """A value, so that modules which hold equal ones are equal, and share a compilation."""

    options: dict[str, Any]
    """Every keyword of `sliding_window_attention`."""

    @classmethod
    def of(cls, options: dict[str, Any]) -> "FlaxAttention":
        signature = inspect.signature(api.sliding_window_attention)
        bound = signature.bind(None, None, None, **options)
        bound.apply_defaults()
        if bound.kwargs["return_residual"]:
            raise ValueError(
                "return_residual must be False: Flax takes only the attention's result"
            )
        return cls(bound.kwargs | {"window": parse_window(bound.kwargs["window"])})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlaxAttention) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents())

    def _contents(self) -> Hashable:
        leaves, tree = jax.tree.flatten(self.options)
        return tree, *map(_hashable, leaves)

    # linen passes only the keywords that are named here, so each that matters must be.
    @standard_modes()
    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: jax.typing.DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: object = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: object = None,
        attn_weights_value_einsum: object = None,
        *,
        segment_ids: SegmentIds | None = None,
        force_fp32_for_softmax: bool = False,  # It always is.
    ) -> jax.Array:
        unsupported = {
            "sow_weights": module,
            "qk_attn_weights_einsum": qk_attn_weights_einsum,
            "attn_weights_value_einsum": attn_weights_value_einsum,
        }
        for name, given in unsupported.items():
            if given is not None:
                raise ValueError(
                    f"{name} is not supported: jax_ops never forms the attention weights"
                )
        if dtype is not None:
            query, key, value = (x.astype(dtype) for x in (query, key, value))
        given = self.options
        heads = parse_heads(query, key, value, given["axis_name"])
        if mask is not None:
            mask = checks.array("mask", mask).astype(bool)
        window = parse_local_window(given["window"], is_causal)
        chosen: dict[str, Any] = {
            "window": window,
            "query_offset": self._query_offset(window, heads.scores_shape, mask),
            "precision": precision if given["precision"] is None else given["precision"],
            "segment_ids": given["segment_ids"] if segment_ids is None else segment_ids,
        }
        options, operands = parse(heads, **given | chosen)
        split = options.split
        operands = pairs.with_bias(split, pairs.with_mask(split, operands, mask), bias)
        if not deterministic:
            broadcast = checks.flag("broadcast_dropout", broadcast_dropout)
            operands = dropout.with_dropout(
                split, operands, dropout_rate, dropout_rng, broadcast=broadcast
            )
        out = api.operator("flax.attention_fn", heads.as_given(), options, operands)
        return cast(jax.Array, out)  # There is no residual.

    def _query_offset(
        self, window: tuple[int, int], shape: tuple[int, ...], mask: jax.Array | None
    ) -> jax.Array | int | None:
        queries, keys = shape[-2:]
        if self.options["query_offset"] is not None or queries == keys:
            return self.options["query_offset"]
        whole = max(queries, keys) + 1 if is_static(queries, keys) else UNBOUNDED
        if min(window) < whole and mask is not None and queries == 1:
            # In decoding, each sequence's mask ends at its position in the cache.
            mask = checks.mask("mask", mask, shape)
            return jnp.where(mask, jnp.arange(keys), 0).max((-3, -2, -1), initial=0)
        # With no window there is no alignment to choose, and Flax's is_causal starts at key 0.
        return 0 if min(self.options["window"]) >= whole else None


def _hashable(option: Hashable) -> Hashable:
    if not isinstance(option, np.ndarray | jax.Array):
        return option
    if not checks.is_concrete(option):
        return id(option)
    return option.shape, option.dtype, np.asarray(option).tobytes()
