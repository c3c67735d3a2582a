"""Sliding-window attention."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_ops._arguments.attention import Operands, Options, Window, parse, parse_packed, ungroup
from jax_ops._arguments.common import Implementation
from jax_ops._binding import Arrays, Kernel, Signature, Wanted, differentiable
from jax_ops.reference import _attention as reference

_MAX_HEAD_SIZE = 256
_ID_BLOCK = 64
_LEAST_SKIPPING_WINDOW = 256
# Below this the float32 sums' traffic outweighs the two products saved.
_LEAST_ONE_PASS_WINDOW = 1024
_RECORD_WORDS = 8480  # This repeats cuda/attention/api.h, whose handler checks it.
_HEAD_OPERANDS = {"query": "tkgh", "key": "skh", "value": "skv", "qkv": "txkh"}
_AXES = _HEAD_OPERANDS | {
    "sinks": "kg",
    "query_ids": "t",
    "key_ids": "s",
    "query_offset": "",
    "out": "tkgv",
    "lse": "ktg",
    "id_bounds": "bw",
}


def sliding_window_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    window: Window = (128, 0),
    scale: float | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike | None = None,
    return_residual: bool = False,
    precision: jax.lax.PrecisionLike = None,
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
      scale: Multiplies the scores. The default is `H ** -0.5`.
      logits_soft_cap: `c`: scaled scores become `c * tanh(score / c)`.
      sinks: `[N]` logits that join each softmax's denominator, with no value.
      segment_ids: Integers `[..., T]`, or a tuple `(query_ids, key_ids)`. A query sees only keys
        with its own id. A negative id is padding: it sees nothing and nothing sees it.
      query_offset: The position of query 0 among the keys, an integer or a `[...]` array, which
        may be traced. Required when `T != S`.
      return_residual: Also return the log-sum-exp `[..., T, N]`, in float32.
      precision: float32 products use TF32 unless this, or `jax.default_matmul_precision`, is
        `"highest"`.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `[..., T, N, Hv]`, or that and the log-sum-exp.
    """
    return dispatch(*parse(**locals()))


def packed_sliding_window_attention(
    qkv: ArrayLike,
    *,
    window: Window = (128, 0),
    scale: float | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    return_residual: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Any:
    """`sliding_window_attention` on the `[..., T, 3, N, H]` result of a fused projection.

    `qkv` is read in place, and its gradient is written packed.
    """
    return dispatch(*parse_packed(**locals()))


def dispatch(options: Options, operands: Operands) -> Any:
    """Runs parsed arguments on the kernels or on XLA."""
    obstacle = _why_no_kernel(operands)
    if obstacle and options.implementation == "cuda":
        raise ValueError(f'implementation="cuda" cannot run this attention: {obstacle}')
    use_xla = obstacle or options.implementation == "xla"
    return (reference.compute if use_xla else _compute)(options, operands)


def _why_no_kernel(operands: Operands) -> str | None:
    for name in _HEAD_OPERANDS:
        if name in operands and operands[name].dtype == jnp.float64:
            return f"{name} is float64, and the kernels take float32, bfloat16 and float16"
        if name in operands and operands[name].shape[-1] > _MAX_HEAD_SIZE:
            size = operands[name].shape[-1]
            return f"{name} has head size {size}, and the kernels take up to {_MAX_HEAD_SIZE}"
    return None


def _forward_reference(options: Options, _: Any, **operands: jax.Array) -> Arrays:
    return dict(zip(("out", "lse"), reference.attend_sequence(options, **operands), strict=True))


def _backward_reference(
    options: Options,
    _: Any,
    out: jax.Array,
    lse: jax.Array,
    out_grad: jax.Array,
    lse_grad: jax.Array | None = None,
    **operands: jax.Array,
) -> Arrays:
    heads = {name: operands.pop(name) for name in _HEAD_OPERANDS if name in operands}
    lse_grad = jnp.zeros_like(lse) if lse_grad is None else lse_grad
    _, pullback = jax.vjp(lambda x: reference.attend_sequence(options, **x, **operands), heads)
    gradients = {f"{name}_grad": x for name, x in pullback((out_grad, lse_grad))[0].items()}
    dots = (out.astype(jnp.float32) * out_grad).sum(-1)
    return {**gradients, "delta": dots.swapaxes(0, 1) - lse_grad}


_forward_kernel = Kernel(
    Signature(
        "jax_ops_attention_forward_v1",
        axes=_AXES | {"split_out": "kptgv", "split_lse": "kptg"},
        optional=["lse"],
        scratch=["split_out", "split_lse", "id_bounds"],
        shardable="k",
    ),
    _forward_reference,
)
_backward_kernel = Kernel(
    Signature(
        "jax_ops_attention_backward_v1",
        axes=_AXES
        | {f"{name}_grad": axes for name, axes in _AXES.items()}
        | {"delta": "ktg", "tile_records": "kre"},
        optional=[f"{name}_grad" for name in _HEAD_OPERANDS],
        scratch=["id_bounds", "tile_records"],
        shardable="k",
    ),
    _backward_reference,
)


def _count_splits(options: Options, operands: Arrays) -> int:
    """How many blocks should share each window, so that a few queries still fill the GPU."""
    if "qkv" in operands:
        return 1
    *batch, queries, kv_heads, group, _ = operands["query"].shape
    blocks = max(1, math.prod(batch) * kv_heads * -(-queries * group // 64))
    span = min(operands["key"].shape[-3], queries + options.left + options.right)
    splits = min(256 // blocks, span // 96)
    return splits if queries * group <= 64 and span >= 512 and splits > 1 else 1


def _count_id_blocks(options: Options, operands: Arrays) -> int:
    """The size of the scratch through which wide windows skip other documents, or 0 for none."""
    if "query_ids" not in operands or options.left + options.right < _LEAST_SKIPPING_WINDOW:
        return 0
    return sum(-(-operands[name].shape[-1] // _ID_BLOCK) for name in ("query_ids", "key_ids"))


def _count_tile_records(options: Options, operands: Arrays, wanted: Wanted) -> int:
    """The size of the scratch in which one pass sums the queries' gradient, or 0 for two passes."""
    if "qkv" in operands:
        query = value = operands["qkv"]
        tokens, keys, group = query.shape[-4], query.shape[-4], 1
    else:
        query, value = operands["query"], operands["value"]
        tokens, keys, group = query.shape[-4], value.shape[-3], query.shape[-2]
    size = max(query.shape[-1], value.shape[-1])
    both_sides = "qkv" in wanted or ("query" in wanted and ("key" in wanted or "value" in wanted))
    fits = (
        query.dtype.itemsize == 2
        and size <= 128
        and 0 < group <= 64
        and "query_ids" not in operands
    )
    if (
        not (both_sides and fits)
        or min(options.left + options.right + 1, keys) < _LEAST_ONE_PASS_WINDOW
    ):
        return 0
    return -(-tokens // ((128 if size <= 64 else 64) // group))


def _forward(options: Options, operands: Arrays, wanted: Wanted) -> tuple[Any, Any]:
    heads = operands["qkv" if "qkv" in operands else "value"]
    splits = _count_splits(options, operands)
    split_type = jnp.float32 if splits > 1 else None
    id_blocks = _count_id_blocks(options, operands)
    results = _forward_kernel(
        options,
        operands,
        {
            "out": heads.dtype,
            "lse": jnp.float32 if wanted or options.return_residual else None,
            "split_out": split_type,
            "split_lse": split_type,
            "id_bounds": jnp.int32 if id_blocks else None,
        },
        g=1,
        v=heads.shape[-1],
        p=splits,
        b=id_blocks,
        w=2,
    )
    out, lse = results["out"], results.get("lse")
    if wanted:
        out = checkpoint_name(out, "jax_ops_attention_out")
        lse = checkpoint_name(lse, "jax_ops_attention_lse")
    return (out, lse if options.return_residual else None), {**operands, "out": out, "lse": lse}


def _backward(options: Options, saved: Arrays, cotangents: Any, wanted: Wanted) -> Arrays:
    out_grad, lse_grad = cotangents
    out_grad = jnp.zeros_like(saved["out"]) if out_grad is None else out_grad
    id_blocks = _count_id_blocks(options, saved)
    records = _count_tile_records(options, saved, wanted)
    results = _backward_kernel(
        options,
        {**saved, "out_grad": out_grad, "lse_grad": lse_grad},
        {f"{name}_grad": wanted[name].dtype for name in _HEAD_OPERANDS if name in wanted}
        | {"delta": jnp.float32, "id_bounds": jnp.int32 if id_blocks else None}
        | {"tile_records": jnp.float32 if records else None},
        r=records,
        e=_RECORD_WORDS,
        b=id_blocks,
        w=2,
    )
    gradients = {name.removesuffix("_grad"): x for name, x in results.items()}
    if "sinks" in wanted:
        lse = jnp.where(saved["lse"] == -jnp.inf, 0, saved["lse"])
        share = jnp.exp(saved["sinks"][..., None, :] - lse)
        gradients["sinks"] = -(share * results["delta"]).sum(-2)
    return gradients


_attention = differentiable(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _compute(options: Options, operands: Operands) -> Any:
    def padded(x: jax.Array) -> jax.Array:
        """The kernels move heads 16 bytes at a time."""
        missing = -x.shape[-1] % (16 // x.dtype.itemsize)
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x

    size = operands["qkv" if "qkv" in operands else "value"].shape[-1]
    out, lse = _attention(
        options, {name: padded(x) if name in _HEAD_OPERANDS else x for name, x in operands.items()}
    )
    return ungroup(options, out[..., :size], lse)
