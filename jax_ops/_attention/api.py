"""The public functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._attention import arguments, dropout, kernels, pairs, reference, shares
from jax_ops._attention.arguments import SegmentIds, Window
from jax_ops._attention.paged import arguments as paged_arguments
from jax_ops._attention.paged import kernels as paged_kernels
from jax_ops._attention.paged import reference as paged_reference
from jax_ops._core.dispatch import Operator
from jax_ops._core.implementation import Implementation
from jax_ops._core.modes import standard_modes
from jax_ops._core.split import AxisName

operator = Operator(
    shares.divided(kernels.compute), shares.divided(reference.compute), kernels.preview
)
_paged_operator = Operator(paged_kernels.compute, paged_reference.compute, paged_kernels.preview)


@standard_modes()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | Window | None = None,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    key_ranges: tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_rng: jax.Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """`jax.nn.dot_product_attention`, with more options. A key is visible where all allow it.

    Unlike there, a query that sees no key gives zeros, the residual is float32, and there may be
    any batch axes.

    Args:
      query: `[..., T, N, H]`.
      key: `[..., S, K, H]`. `N` is a multiple of `K`.
      value: `[..., S, K, Hv]`.
      bias: Floats that broadcast to `[..., N, T, S]`, added after the cap. `-inf` masks.
      mask: Booleans that broadcast likewise; True is visible.
      is_causal: Whether the query at position `p` sees only keys up to `p`.
      query_seq_lengths: Integers `[...]`. Later queries are padding.
      key_value_seq_lengths: The same for the keys.
      local_window_size: `(left, right)`, both included, or one integer for both.
      key_ranges: `(start, end)`, integers that broadcast to `[..., T]`: query `t` sees the keys
        from `start[t]` and before `end[t]`.
      query_offset: The position of query 0 among the keys. The default is 0.
      dropout_rate: The share of the weights to drop, from 0 and below 1. The rest are scaled up.
      dropout_rng: A random key. With the indices of the sequence, the head, the query and the key,
        it alone decides which weights are dropped.

    The other arguments and the result are those of `sliding_window_attention`.
    """
    heads = arguments.parse_heads(query, key, value, axis_name)
    queries, keys = heads.scores_shape[-2:]
    options, operands = arguments.parse(
        heads,
        window=arguments.parse_local_window(local_window_size, is_causal),
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        segment_ids=segment_ids,
        query_offset=0 if query_offset is None and queries != keys else query_offset,
        return_residual=return_residual,
        precision=precision,
        axis_name=axis_name,
        implementation=implementation,
    )
    split = options.split
    options, operands = pairs.with_lengths(
        options, operands, query_seq_lengths, key_value_seq_lengths
    )
    operands = pairs.with_bias(split, pairs.with_mask(split, operands, mask), bias)
    operands = pairs.with_key_ranges(operands, key_ranges)
    operands = dropout.with_dropout(split, operands, dropout_rate, dropout_rng)
    return operator("dot_product_attention", heads.as_given(), options, operands)


@standard_modes()
def sliding_window_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    window: Window = (128, 0),
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    query_offset: ArrayLike | None = None,
    return_residual: bool = False,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """Scaled dot-product attention in which each query sees a window of keys.

    A query that sees no key gives zeros, and zero gradients.

    Args:
      query: `[..., T, N, H]`.
      key: `[..., S, K, H]`. `N` is a multiple of `K`; head `n` uses key head `n // (N // K)`.
      value: `[..., S, K, Hv]`.
      window: `(left, right)`: the query at position `p` sees keys `p - left` to `p + right`, both
        included. None on a side means no bound. Hugging Face's `sliding_window=W` is `(W - 1, 0)`.
      scale: Multiplies the scores. The default is `H ** -0.5`. It may be traced.
      logits_soft_cap: `c`: scaled scores become `c * tanh(score / c)`.
      sinks: `[N]` logits that join each softmax's denominator, with no value.
      segment_ids: Integers `[..., T]`, or a tuple `(query_ids, key_ids)`. A query sees only keys
        with its own id. A negative id is padding: it sees nothing and nothing sees it. Padding
        may hold NaN.
      query_offset: The position of query 0 among the keys, an integer or a `[...]` array, which
        may be traced. Required when `T != S`.
      return_residual: Also return the log-sum-exp `[..., T, N]`, in float32.
      precision: float32 products use TF32 unless this, or `jax.default_matmul_precision`, is
        `"highest"`. For 16-bit operands that refines the queries' gradient.
      axis_name: The mesh axis that divides the sequence. An Explicit mesh needs none. Inside
        `shard_map` the arrays are this device's share, and positions count from the first share.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `[..., T, N, Hv]`, or that and the log-sum-exp.
    """
    heads = arguments.parse_heads(query, key, value, axis_name)
    options, operands = arguments.parse(
        heads,
        window=window,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        segment_ids=segment_ids,
        query_offset=query_offset,
        return_residual=return_residual,
        precision=precision,
        axis_name=axis_name,
        implementation=implementation,
    )
    return operator("sliding_window_attention", heads.as_given(), options, operands)


@standard_modes()
def packed_sliding_window_attention(
    qkv: ArrayLike,
    *,
    window: Window = (128, 0),
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    return_residual: bool = False,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """`sliding_window_attention` on the `[..., T, 3, N, H]` result of a fused projection.

    `qkv` is read in place, and its gradient is written packed.
    """
    heads = arguments.parse_packed(qkv)
    options, operands = arguments.parse(
        heads,
        window=window,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        segment_ids=segment_ids,
        query_offset=None,
        return_residual=return_residual,
        precision=precision,
        axis_name=axis_name,
        implementation=implementation,
    )
    return operator("packed_sliding_window_attention", heads, options, operands)


@standard_modes()
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    window: Window = (None, 0),
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention over a paged cache, for decoding. It has no gradient.

    Pages and slots that no query sees may hold NaN, and their table entries may be anything. A bad
    entry that a query sees, or a bad length, raises if concrete and gives NaN if traced.

    Args:
      query: `[B, T, N, H]`: each row's last `T` positions, whose keys are in the cache already.
      key_pages: `[P, page, K, H]`, in a float type or `float8_e4m3fn`. `page` is a multiple of 16.
      value_pages: `[P, page, K, Hv]`, in the same type.
      page_table: Integers `[B, M]`. Position `s` of row `b` lies at
        `[page_table[b, s // page], s % page]`. Rows may share pages, and a row may reuse its own.
      lengths: Integers `[B]`, from 0 to `M * page`: how many keys each row has.
      key_scale: Multiplies the keys: a scalar, or `[K]`.
      value_scale: The same for the values.

    The other arguments and the result are those of `sliding_window_attention`.
    """
    heads = paged_arguments.parse_heads(query, key_pages, value_pages)
    table, row_lengths = paged_arguments.parse_table(heads, page_table, lengths, window)
    options, shared = arguments.parse(
        heads,
        window=window,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        sinks=paged_arguments.parse_sinks(sinks, heads),
        segment_ids=None,
        query_offset=row_lengths,
        return_residual=return_residual,
        precision=None,
        implementation=implementation,
    )
    operands = paged_arguments.Operands(
        *heads,
        table,
        row_lengths,
        shared.sinks,
        shared.scale_factor,
        paged_arguments.parse_scale("key_scale", key_scale, heads),
        paged_arguments.parse_scale("value_scale", value_scale, heads),
    )
    return _paged_operator("paged_attention", heads.as_given(), options, operands)
