"""Drop-in functions for Flax modules. Importing this does not import Flax."""

import inspect as _inspect
import typing as _typing
from collections import abc as _abc

import jax as _jax

from jax_ops import _attention, _avg_pool3d, _masked_attention
from jax_ops._arguments import avg_pool3d as _pool_arguments
from jax_ops._arguments import common as _common

__all__ = ["attention_fn", "avg_pool"]


def attention_fn(**options: _typing.Any) -> _abc.Callable[..., _jax.Array]:
    """An `attention_fn=` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A key is visible where both the window and Flax's mask allow it. Masks that amount to padding or
    packed documents inside the window run in the kernels, and any other goes through XLA. With
    `decode=True` the query's position is read from the mask. A query that sees no key gives zeros,
    where Flax's own function gives the mean of all values.

    Args:
      **options: Those of `jax_ops.sliding_window_attention`, less `return_residual`.
    """
    bound = _inspect.signature(_attention.sliding_window_attention).bind(
        None, None, None, **options
    )
    bound.apply_defaults()
    options = bound.kwargs
    if options["return_residual"]:
        raise ValueError("return_residual must be False: Flax takes only the attention's result")

    # linen passes only the keywords that are named here, so each that matters must be.
    def attend(
        query: _jax.Array,
        key: _jax.Array,
        value: _jax.Array,
        bias: _typing.Any = None,
        mask: _jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: _typing.Any = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: _typing.Any = None,
        precision: _jax.lax.PrecisionLike = None,
        module: _typing.Any = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: _typing.Any = None,
        attn_weights_value_einsum: _typing.Any = None,
    ) -> _jax.Array:
        if dropout_rate > 0 and not deterministic:
            raise ValueError(
                f"dropout_rate must be 0, got {dropout_rate}: jax_ops has no attention dropout"
            )
        unsupported = {
            "bias": bias,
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
        chosen = options if options["precision"] is not None else options | {"precision": precision}
        return _masked_attention.attend(
            query, key, value, mask, _common.flag("is_causal", is_causal), chosen
        )

    return attend


def avg_pool(
    inputs: _jax.typing.ArrayLike,
    window_shape: _abc.Sequence[int],
    strides: _abc.Sequence[int] | None = None,
    padding: str | _abc.Sequence[_abc.Sequence[int]] = "VALID",
    count_include_pad: bool = True,
) -> _jax.Array:
    """`flax.linen.avg_pool` over one to three axes, through `jax_ops.avg_pool3d`.

    Args:
      inputs: `[..., *window axes, features]`.
      window_shape: One to three integers.
      strides: As many integers. As in Flax, the default is 1 and not the window.
      padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, or a `(low, high)` pair for each axis. Unlike in
        Flax, each pad must be smaller than the window, and some window must fit.
      count_include_pad: Whether padding counts in the divisor.
    """
    x = _common.float_array("inputs", inputs)
    kernel, stride, pads = _pool_arguments.parse_flax(x.shape, window_shape, strides, padding)
    first = x.ndim - len(window_shape) - 1
    missing = range(first, first + 3 - len(window_shape))
    volume = _jax.lax.expand_dims(x, missing)
    pooled = _avg_pool3d.avg_pool3d(
        volume, kernel, stride, pads, count_include_pad=count_include_pad, layout="NDHWC"
    )
    return _jax.lax.squeeze(pooled, missing)
