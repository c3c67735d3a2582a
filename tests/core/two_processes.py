"""Trains a small model, and prints its losses. With a port and a rank, as one of two processes."""

import json
import sys

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)
if arguments := sys.argv[1:]:
    port, rank = arguments
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import harness  # noqa: E402
import numpy as np  # noqa: E402
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import jax_ops  # noqa: E402

harness.use_emulator()
mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
options = {"axis_name": "x", "implementation": "cuda"}


def place(x, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)


def loss(weights, x, labels):
    """The sequence is divided in attention, and the classes in the loss."""
    qkv = (x @ weights[0]).reshape(16, 3, 2, 4)
    out = jax_ops.packed_sliding_window_attention(
        qkv, window=(3, 0), precision="highest", **options
    )
    return jax_ops.linear_cross_entropy(out.reshape(16, 8), weights[1], labels, **options)


@jax.jit
def step(weights, *batch):
    value, gradients = jax.value_and_grad(loss)(weights, *batch)
    return value, [w - g for w, g in zip(weights, gradients, strict=True)]


weights = [
    place(harness.random(0, (6, 24), scale=0.4)),
    place(harness.random(1, (8, 16)), None, "x"),
]
batch, losses = (place(harness.random(2, (16, 6)), "x"), place(np.arange(16) * 7 % 16)), []
with jax.set_mesh(mesh):
    for _ in range(5):
        value, weights = step(weights, *batch)
        losses.append(float(value))
print(json.dumps(losses))
