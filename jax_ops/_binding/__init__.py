"""How a CUDA kernel becomes a JAX function. Nothing here knows about any one operator."""

from jax_ops._binding.gradient import Arrays, Wanted, differentiable
from jax_ops._binding.primitive import Kernel
from jax_ops._binding.signature import Signature

__all__ = ["Arrays", "Kernel", "Signature", "Wanted", "differentiable"]
