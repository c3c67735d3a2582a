"""The kernel."""

import functools

import jax
import jax.numpy as jnp

from jax_ops._attention.arguments import Options, Result, ungroup
from jax_ops._attention.kernels import MOST_FAST_CAP
from jax_ops._attention.paged import reference
from jax_ops._attention.paged.arguments import Operands, Results, without_gradient
from jax_ops._core.plan import Plan
from jax_ops._core.primitive import Kernel
from jax_ops._core.sharding import vary_together

_kernel = Kernel[Options, Operands, Results](
    "jax_ops_paged_attention_v1",
    Results,
    lambda options, operands, _: reference.attend(options, operands),
    shardable="k",
)


def preview(options: Options, operands: Operands) -> Plan:
    if options.algorithm:
        return Plan(f"the kernels do not have the precision {options.algorithm}")
    if options.soft_cap > MOST_FAST_CAP and operands.query.dtype.itemsize == 2:
        return Plan(f"the kernel's tanh is too coarse for a cap over {MOST_FAST_CAP} in 16 bits")
    return _kernel.plan(options, operands, {"out": operands.query.dtype})


@functools.partial(jax.jit, static_argnums=0)
@without_gradient
def compute(options: Options, operands: Operands) -> Result:
    types = {"out": operands.query.dtype, "lse": jnp.float32 if options.return_residual else None}
    return ungroup(options, *_kernel(options, vary_together(operands), types))
