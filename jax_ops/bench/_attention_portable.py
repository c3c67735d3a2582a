"""Attention on the kernels that GPUs other than Hopper get, against the best peers they have."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._case import Case, Function, normal


def portable(case: Case, options: Sequence[str], shape: Mapping[str, Any]) -> Case:
    """FA2 goes without a cap and sinks, which PyTorch's lacks, so it does less work there."""
    ours: Function = _documents_as_ranges if "ranges" in options else case.ours
    operands = list(case.operands)
    if "cap" in options:
        ours = functools.partial(ours, logits_soft_cap=50.0)
    if "sinks" in options:
        ours = functools.partial(_with_sinks, ours)
        operands.insert(3, normal(3, (shape["heads"],), "float32"))

    starts = None
    if shape.get("documents"):
        starts = np.asarray(operands[-1])
    elif shape.get("padded"):  # FA2 takes the first tokens as packed rows, and so pays for no copy.
        starts = np.cumsum([0, *operands[-1].tolist()])
    peers = {"FA2": functools.partial(_flash_attention_2, shape, starts)}
    if shape.get("bias"):
        peers = {"PyTorch": functools.partial(_memory_efficient, shape.get("causal", True))}
    xla = functools.partial(ours, implementation="xla")
    differs = shape.get("dropout") or shape.get("padded") or {"cap", "sinks"} & {*options}
    return dataclasses.replace(
        case,
        operands=operands,
        differentiated=case.differentiated + ("sinks" in options),
        ours=ours,
        portable=True,
        peers={"XLA": case.peers["XLA"] if shape.get("dense_mask") else xla},
        torch_peers=peers,
        random_peers=["FA2"] * bool(differs),
    )


def _with_sinks(function: Function, *operands: jax.Array, **options: Any) -> jax.Array:
    return function(*operands[:3], *operands[4:], sinks=operands[3], **options)


def _documents_as_ranges(*operands: jax.Array, **options: Any) -> Any:
    q, k, v, _, first_keys, _ = operands
    ranges = first_keys, jnp.arange(q.shape[1]) + 1
    return jax_ops.dot_product_attention(q, k, v, key_ranges=ranges, **options)


def _flash_attention_2(shape: Mapping[str, Any], starts: np.ndarray | None) -> Function:
    """With `starts`, its variable-length call."""
    import torch

    bounds, longest = None, shape["tokens"]
    if starts is not None:
        bounds = torch.tensor(starts, dtype=torch.int32, device="cuda")
        longest = int(np.diff(starts).max())
    left, right = shape.get("window", (None, None))

    def attend(*operands: Any) -> Any:
        return torch.ops.aten._flash_attention_forward(
            *(x if bounds is None else x.flatten(0, 1) for x in operands[:3]),
            cum_seq_q=bounds,
            cum_seq_k=bounds,
            max_q=longest,
            max_k=longest,
            dropout_p=shape.get("dropout", 0.0),
            is_causal=shape.get("causal", True),
            return_debug_mask=False,
            window_size_left=left,
            window_size_right=right,
        )[0].view(operands[0].shape)

    return attend


def _memory_efficient(is_causal: bool) -> Function:
    """PyTorch's kernel for a bias, which FA2 does not take. It is sm_80 code on an H100 too."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(q: Any, k: Any, v: Any, bias: Any) -> Any:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), bias, is_causal=is_causal
            ).transpose(1, 2)

    return attend
