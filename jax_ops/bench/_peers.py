"""The peers that need coaxing."""

import sys
from typing import Any
from unittest import mock

import jax

from jax_ops.bench._case import Function, Unsupported


def import_tokamax() -> Any:
    # It imports xprof for a profiler of its own, which is not used here.
    for module in ("xprof", "xprof.cli", "xprof.cli.tools"):
        sys.modules.setdefault(module, mock.MagicMock())
    import tokamax
    from absl import flags  # type: ignore[import-not-found, import-untyped, unused-ignore]

    flags.FLAGS.mark_as_parsed()  # Or it would parse our command line.
    return tokamax


def import_flash_attention_3(query: jax.Array) -> Any:
    import flash_attn3_jax

    if query.shape[-1] != 128 or query.dtype.itemsize != 2:
        raise Unsupported("its wheel has only 16-bit heads of size 128")
    return flash_attn3_jax


def tokamax_from_keys(first_keys: jax.Array | None, *qkv: jax.Array) -> jax.Array:
    """Causal, from each query's first key on. Its public function takes no ranges of keys."""
    import_tokamax()
    from tokamax._src.ops.attention import api, base

    mask = base.Mask(k_start=None if first_keys is None else first_keys[:, None], is_causal=True)
    return api.IMPLEMENTATIONS["mosaic_gpu"](*qkv, mask=mask)


def cudnn_directly(
    *qkv: jax.Array,
    rate: float,
    is_causal: bool = False,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
) -> jax.Array:
    # jax.nn does not pass dropout on, nor values of another head size.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    kinds = ["PADDING"] * (query_seq_lengths is not None) + ["CAUSAL"] * is_causal
    attend: Function = cudnn.dot_product_attention
    return attend(
        *qkv,
        q_seqlen=query_seq_lengths,
        kv_seqlen=key_value_seq_lengths,
        scale=qkv[0].shape[-1] ** -0.5,
        mask_type=cudnn.MaskType["_".join(kinds) or "NO_MASK"],
        dropout_rate=rate,
    )
