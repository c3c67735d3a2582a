"""CUDA kernels for JAX that behave like any other JAX function."""

import importlib.metadata as _metadata
import pkgutil as _pkgutil

# Run from a checkout, this folder shadows the installed package, which holds the extension.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_ops import flax as flax  # Not in __all__, where it would hide Flax itself.
from jax_ops import reference
from jax_ops._attention.api import (
    dot_product_attention,
    packed_sliding_window_attention,
    paged_attention,
    sliding_window_attention,
)
from jax_ops._batch_fc.api import batch_fc
from jax_ops._core.explain import explain
from jax_ops._core.implementation import default_implementation
from jax_ops._ensemble.api import ensemble_reduce, segment_sigmoid_mean
from jax_ops._kl_div.api import kl_div
from jax_ops._losses.api import (
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_top_k_distillation_loss,
    top_k_distillation_loss,
)
from jax_ops._pooling.api import adaptive_avg_pool, avg_pool, avg_pool3d, avg_pool3d_output_size

try:
    __version__ = _metadata.version("jax_ops")
except _metadata.PackageNotFoundError:
    __version__ = "0+uninstalled"

__all__ = [
    "adaptive_avg_pool",
    "avg_pool",
    "avg_pool3d",
    "avg_pool3d_output_size",
    "batch_fc",
    "cross_entropy",
    "default_implementation",
    "distillation_loss",
    "dot_product_attention",
    "ensemble_reduce",
    "explain",
    "kl_div",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_top_k_distillation_loss",
    "packed_sliding_window_attention",
    "paged_attention",
    "reference",
    "segment_sigmoid_mean",
    "sliding_window_attention",
    "top_k_distillation_loss",
]
