"""The plain `jax.numpy` definition of each operator, with the operator's own name and arguments.

These are what `implementation="xla"` runs, and what runs on CPU, TPU and ROCm.
"""

from jax_ops._arguments.avg_pool3d import avg_pool3d_output_size
from jax_ops.reference._attention import packed_sliding_window_attention, sliding_window_attention
from jax_ops.reference._avg_pool3d import avg_pool3d
from jax_ops.reference._batch_fc import batch_fc
from jax_ops.reference._distillation import distillation_loss
from jax_ops.reference._ensemble import ensemble_reduce, segment_sigmoid_mean
from jax_ops.reference._kl_div import kl_div
from jax_ops.reference._linear_distillation import linear_distillation_loss

__all__ = [
    "avg_pool3d",
    "avg_pool3d_output_size",
    "batch_fc",
    "distillation_loss",
    "ensemble_reduce",
    "kl_div",
    "linear_distillation_loss",
    "packed_sliding_window_attention",
    "segment_sigmoid_mean",
    "sliding_window_attention",
]
