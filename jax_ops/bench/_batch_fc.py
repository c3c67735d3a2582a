"""batch_fc workloads and their peers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench._case import Case, Function, arithmetic_of, normal, size_of


def batch_fc(
    slots: int,
    instances: int,
    in_dim: int,
    out_dim: int,
    dtype: str,
    precision: str | None = None,
    shared: bool = False,
    parameter_dtype: str | None = None,
    **options: Any,
) -> Case:
    slot_axis, activation = options.get("slot_axis", 0), options.get("activation")
    rows = (instances,) if shared else (instances, slots) if slot_axis else (slots, instances)
    x = normal(0, (*rows, in_dim), dtype)
    weight = normal(1, (slots, in_dim, out_dim), parameter_dtype or dtype, in_dim**-0.5)
    # XLA rounds the product before it adds the bias. With a large one, that flips many ReLUs.
    bias = normal(2, (slots, out_dim), parameter_dtype or dtype, 0.1)
    ours = functools.partial(jax_ops.batch_fc, dtype=dtype, precision=precision, **options)
    y = jax.eval_shape(ours, x, weight, bias)

    def plain(x: jax.Array, weight: jax.Array, bias: jax.Array, broadcasts: bool) -> jax.Array:
        if broadcasts:
            x = jnp.repeat(jnp.expand_dims(x, slot_axis), slots, slot_axis)
        axes = "ns" if slot_axis else "sn"
        subscripts = f"{axes if x.ndim == 3 else 'n'}i,sio->{axes}o"
        z = jnp.einsum(subscripts, x, weight.astype(dtype), precision=precision)
        z += jnp.expand_dims(bias.astype(dtype), 1 - slot_axis)
        return getattr(jax.nn, activation)(z) if activation else z

    peers: dict[str, Function] = {"XLA": functools.partial(ours, implementation="xla")}
    if x.dtype.itemsize == 2:
        peers["XLA plain"] = functools.partial(plain, broadcasts=False)
    if shared:
        peers["XLA broadcast"] = functools.partial(plain, broadcasts=True)
    flops = 2 * slots * instances * in_dim * out_dim
    return Case(
        (x, weight, bias),
        3,
        ours,
        peers,
        (size_of(x, weight, y), 3 * size_of(x, weight) + 2 * size_of(y)),
        (flops, 3 * flops),
        arithmetic_of(dtype, precision),
    )
