"""Compiles programs for eight GPUs on a machine with one, and checks their collectives."""

import jax

jax.config.update("jax_mock_gpu_topology", "8x1x1")

import numpy as np  # noqa: E402
from jax.sharding import AxisType, Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from meshes import collectives  # noqa: E402
from operator_table import BY_INSTANCES, OPERATORS, train  # noqa: E402

import jax_ops  # noqa: E402

# Or the autotuner would wait for ever for the processes that do not exist.
ALONE = {"xla_gpu_shard_autotuning": False}
# Llama 3.2 1B, with a window.
HEADS, KV_HEADS, SIZE, CLASSES, WINDOW = 32, 8, 64, 128_256, 1023
WIDTH = HEADS * SIZE


def compiled_text(function, mesh, *operands):
    """Each operand is a shape, a type and a spec."""
    placed = [jax.ShapeDtypeStruct(*x[:2], sharding=NamedSharding(mesh, x[2])) for x in operands]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = jax.jit(function).lower(*placed).compile(ALONE).as_text()
    assert "jax_ops_" in program and f"num_partitions={mesh.size}" in program
    return program


def check_batch_axes(devices):
    mesh = Mesh(devices[:4], ("x",))
    for name, operator in (OPERATORS | BY_INSTANCES).items():
        operands = zip(operator.shapes, operator.specs(), strict=True)
        program = compiled_text(
            train(operator.using("cuda")), mesh, *((x, "float32", spec) for x, spec in operands)
        )
        assert "all-gather" not in program, name


def step_traffic(mesh, batch, tokens, by_row, sequence=None, classes=None):
    """Of an attention layer and the loss, with their gradients."""

    def loss(q, k, v, head, labels):
        out = jax_ops.sliding_window_attention(
            q, k, v, window=(WINDOW, 0), axis_name=sequence, implementation="cuda"
        )
        hidden = out.reshape(batch, tokens, WIDTH)
        return jax_ops.linear_cross_entropy(
            hidden, head, labels, axis_name=classes, implementation="cuda"
        )

    program = compiled_text(
        jax.value_and_grad(loss, range(4)),
        mesh,
        *(((batch, tokens, n, SIZE), "bfloat16", by_row) for n in (HEADS, KV_HEADS, KV_HEADS)),
        ((WIDTH, CLASSES), "bfloat16", P(None, classes)),
        ((batch, tokens), "int32", by_row),
    )
    return collectives(program)


def check_llama(devices):
    head, halo, rows = 2 * WIDTH * CLASSES, 2 * WINDOW * KV_HEADS * SIZE, 16_384
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "x"), (axis_type,) * 2)
        # The count of labels, the loss, and the head's gradient.
        summed = {"all-reduce": [4, 4, head]}
        found = step_traffic(mesh, 8, rows, P(("data", "x")))
        assert found == summed, found
        found = step_traffic(mesh, 2, 4 * rows, P("data", "x"), sequence="x")
        assert found == summed | {"collective-permute": [halo] * 4}, found
        found = step_traffic(mesh, 2, rows, P("data"), classes="x")
        # In each of two chunks, the labels' logits and 8 numbers a row from each device.
        sums = [4, 4, *[4 * rows // 2] * 2, 2 * rows * WIDTH, head // 4]
        assert found == {"all-reduce": sums, "all-gather": [4 * 8 * 4 * rows // 2] * 2}, found


def check_hidden_gradient(devices):
    """It is sharded as the hidden states are, whichever way the loss divided their rows."""
    mesh, rows = Mesh(np.reshape(devices, (2, 4)), ("data", "x")), 16_384
    for by_row, gathered in ((P(("data", "x")), []), (P("data"), [2 * 4 * rows * WIDTH])):
        program = compiled_text(
            jax.grad(jax_ops.linear_cross_entropy),
            mesh,
            ((8, rows, WIDTH), "bfloat16", by_row),
            ((WIDTH, CLASSES), "bfloat16", P()),
            ((8, rows), "int32", by_row),
        )
        assert collectives(program).get("all-gather", []) == gathered, collectives(program)


if __name__ == "__main__":
    check_batch_axes(jax.devices())
    check_llama(jax.devices())
    check_hidden_gradient(jax.devices())
