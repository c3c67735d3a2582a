"""The plain `jax.numpy` definition of each operator, with the operator's own name and arguments.

These are what `implementation="xla"` runs, and what runs on CPU, TPU and ROCm.
"""

from jax_ops._attention import api as _attention
from jax_ops._batch_fc import api as _batch_fc
from jax_ops._core.implementation import reference_of as _reference_of
from jax_ops._ensemble import api as _ensemble
from jax_ops._kl_div import api as _kl_div
from jax_ops._losses import api as _losses
from jax_ops._pooling import api as _pooling
from jax_ops._pooling.api import avg_pool3d_output_size

dot_product_attention = _reference_of(_attention.dot_product_attention)
packed_sliding_window_attention = _reference_of(_attention.packed_sliding_window_attention)
paged_attention = _reference_of(_attention.paged_attention)
sliding_window_attention = _reference_of(_attention.sliding_window_attention)
batch_fc = _reference_of(_batch_fc.batch_fc)
ensemble_reduce = _reference_of(_ensemble.ensemble_reduce)
segment_sigmoid_mean = _reference_of(_ensemble.segment_sigmoid_mean)
kl_div = _reference_of(_kl_div.kl_div)
distillation_loss = _reference_of(_losses.distillation_loss)
linear_distillation_loss = _reference_of(_losses.linear_distillation_loss)
cross_entropy = _reference_of(_losses.cross_entropy)
linear_cross_entropy = _reference_of(_losses.linear_cross_entropy)
linear_top_k_distillation_loss = _reference_of(_losses.linear_top_k_distillation_loss)
top_k_distillation_loss = _reference_of(_losses.top_k_distillation_loss)
adaptive_avg_pool = _reference_of(_pooling.adaptive_avg_pool)
avg_pool = _reference_of(_pooling.avg_pool)
avg_pool3d = _reference_of(_pooling.avg_pool3d)

__all__ = [
    "adaptive_avg_pool",
    "avg_pool",
    "avg_pool3d",
    "avg_pool3d_output_size",
    "batch_fc",
    "cross_entropy",
    "distillation_loss",
    "dot_product_attention",
    "ensemble_reduce",
    "kl_div",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_top_k_distillation_loss",
    "packed_sliding_window_attention",
    "paged_attention",
    "segment_sigmoid_mean",
    "sliding_window_attention",
    "top_k_distillation_loss",
]
