"""Saves the missing programs of exported/. Run it with the oldest supported JAX:

    PYTHONPATH=tests:tests/support python tests/compat/save_programs.py

A program takes no arguments. It returns an operator's results and gradients twice: from the
kernels, and from jax.numpy. Never replace a file once it has been released.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import emulator
import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import TARGETS
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_exported import FOLDER

import jax_ops
from jax_ops._losses import fused, linear

MESH = jax.sharding.AbstractMesh((2,), ("x",), (AxisType.Auto,))


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    """Of the operands and `implementation`."""
    shapes: list
    dtype: str = "float32"
    constants: int = 0
    """How many of the last operands have no gradient."""
    sharded_axes: list | None = None
    """For each operand, the axis that two devices divide."""


def attention(queries, keys, heads, size, dtype, constants=0, sharded_axes=None, **options):
    shapes = [(2, queries, heads[0], size), *[(2, keys, heads[1], size)] * 2]
    function = partial(jax_ops.sliding_window_attention, **options)
    return Program(function, shapes, dtype, constants, sharded_axes)


def documents(tokens, size, **options):
    def function(q, k, v, sinks, **rest):
        position = jnp.arange(tokens)
        ids = jnp.where(position < tokens - 9, position // 70, -1)
        return jax_ops.sliding_window_attention(
            q, k, v, sinks=sinks, segment_ids=ids, **options, **rest
        )

    return Program(function, [(tokens, 2, size), *[(tokens, 1, size)] * 2, (2,)], "bfloat16")


def general(mask_shape, x, bias, **rest):
    mask = noise(7, mask_shape, "float32") > -0.5
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    return jax_ops.dot_product_attention(x, x, x, bias, mask, **options, **rest)


def paged(cache, q, keys, values, sinks, **rest):
    pools = [x.astype(jnp.float16).astype(cache) for x in (keys, values)]
    options = {"key_scale": [0.5, 2.0], "value_scale": 3.0, "scale": jnp.cos(1.0), **rest}
    table = np.arange(3 * 30).reshape(3, 30) * 7 % 11
    return jax_ops.paged_attention(
        q, *pools, table, [470, 2, 100], sinks=sinks, return_residual=True, **options
    )


def layers(instances, inputs, outputs, dtype="float32", bias=True, constants=0, **options):
    shapes = [(2, instances, inputs), (2, inputs, outputs), (2, outputs)]
    return Program(partial(jax_ops.batch_fc, **options), shapes[: 2 + bias], dtype, constants)


def narrowed(x, weight, implementation):
    dtype = "float16" if implementation == "cuda" else None
    return jax_ops.batch_fc(
        x, weight, dtype=dtype, activation="sigmoid", implementation=implementation
    )


def labelled(student, teacher, weights, **rest):
    labels = jnp.arange(len(student)) * 7 % 40 - 1
    return jax_ops.distillation_loss(
        student, teacher, weights=2 + weights, labels=labels, hard_weight=0.25, **rest
    )


def with_aux(*model, **rest):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "logits_soft_cap": 2.0, "return_aux": True}
    function = jax_ops.cross_entropy if len(model) == 1 else jax_ops.linear_cross_entropy
    loss, aux = function(*model, [5, -1, 9000], **options, **rest)
    return loss, aux.logsumexp, aux.entropy, aux.prediction.astype(jnp.float32)


def scored(hidden, embedding, bias, implementation):
    """Rounded in the same way for XLA, which is given float32."""
    hidden, embedding, bias = (x.astype(jnp.float16) for x in (hidden, embedding, bias))
    return with_aux(
        hidden, embedding.T, head_bias=bias, chunk_size=1, implementation=implementation
    )


def trained(hidden, embedding, implementation):
    rounded = (x.astype(jnp.bfloat16) for x in (hidden, embedding.T))
    options = {"logits_soft_cap": 2.0, "return_aux": True, "reduction": "none", "chunk_size": 2}
    loss, aux = jax_ops.linear_cross_entropy(
        *rounded, [5, -1, 299], **options, implementation=implementation
    )
    return loss, aux.logsumexp


def odd_heads(hidden, embedding, teacher_embedding, **rest):
    return jax_ops.linear_distillation_loss(
        hidden, embedding.T, hidden, teacher_embedding.T, beta=0.5, **rest
    )


def listed(logits, **rest):
    options = {"labels": [5, -1, 9000], "hard_weight": 0.25, "temperature": 2.0, "beta": 0.5}
    ids = [[5, 7, -1], [0, 1, 2], [16999, 3, 8000]]
    return jax_ops.top_k_distillation_loss(logits, [[-1, -2, -3]] * 3, ids, **options, **rest)


def streamed(x, weights, **rest):
    return jax_ops.ensemble_reduce(x, jnp.arange(300) % 61, weights, **rest)


WIDE = {"window": (1023, 0), "query_offset": 1030}


def divided_classes(student, teacher, **rest):
    ids, options = np.array([[0, 9], [15, -1], [3, 4]]), {"axis_name": "x", **rest}
    mixed = {"labels": ids[:, 0], "hard_weight": 0.3, "beta": 0.5, **options}
    return (
        jax_ops.cross_entropy(student, ids[:, 0], **options),
        jax_ops.distillation_loss(student, teacher, **mixed),
        jax_ops.top_k_distillation_loss(student, np.full((3, 2), -1.0), ids, **mixed),
    )


PROGRAMS = {
    "attention-lse-grad": attention(
        9, 9, (4, 2), 8, "float32", window=(4, 2), logits_soft_cap=2.0, return_residual=True
    ),
    "attention-query-grad-alone": attention(9, 9, (2, 2), 8, "float16", constants=2, scale=-0.3),
    "attention-splits": attention(
        1, 700, (4, 2), 16, "float32", window=(None, 0), query_offset=np.array([650, 20])
    ),
    "attention-decode-padded": Program(
        partial(jax_ops.dot_product_attention, key_value_seq_lengths=[650, 20]),
        [(2, 1, 4, 16), *[(2, 700, 2, 16)] * 2],
    ),
    **{
        f"paged_attention-{cache}": Program(
            partial(paged, cache), [(3, 2, 4, 16), *[(11, 16, 2, 16)] * 2, (4,)], "float16", 4
        )
        for cache in ("float16", "float8_e4m3fn")
    },
    "attention-tile-records-64": attention(70, 1100, (2, 1), 16, "bfloat16", **WIDE),
    "attention-tile-records-128": attention(70, 1100, (3, 1), 72, "float16", **WIDE),
    "attention-mask": Program(partial(general, (9, 9)), [(2, 9, 2, 8), (2, 9, 9)]),
    "attention-mask-by-head": Program(partial(general, (2, 9, 9)), [(2, 9, 2, 8), (9, 9)]),
    "attention-split-bias-grads": Program(partial(general, (9, 9)), [(9, 9, 2, 8), (2, 9, 9)]),
    "attention-odd-seeds": Program(
        partial(general, (80, 80)), [(1, 80, 2, 16), (80, 80)], "float16", constants=1
    ),
    "attention-narrow-documents": documents(200, 16, window=(40, 0)),
    "attention-wide-documents": documents(200, 136, window=(300, 0)),
    "attention-visits": attention(
        70,
        1100,
        (2, 1),
        16,
        "bfloat16",
        segment_ids=(np.arange(70) // 40, np.arange(1100) // 600),
        **WIDE,
    ),
    "avg_pool3d-split-sums": Program(
        partial(jax_ops.avg_pool3d, kernel_size=(20, 33, 35)), [(2, 20, 33, 35)]
    ),
    "avg_pool3d-uneven-pads": Program(
        partial(
            jax_ops.avg_pool3d,
            kernel_size=(2, 3, 4),
            stride=(1, 2, 3),
            padding=((0, 1), (2, 0), (1, 3)),
            ceil_mode=True,
            count_include_pad=False,
        ),
        [(2, 3, 6, 9)],
    ),
    "avg_pool3d-divisor": Program(
        partial(jax_ops.avg_pool3d, kernel_size=2, divisor_override=3.0), [(2, 4, 4)], "float16"
    ),
    "avg_pool-dilated": Program(
        partial(jax_ops.avg_pool, kernel_size=(2, 3), dilation=(3, 2)), [(2, 9, 11)]
    ),
    "adaptive_avg_pool": Program(
        partial(jax_ops.adaptive_avg_pool, output_size=(2, 7)), [(2, 5, 3)]
    ),
    "batch_fc-inner-grad": layers(20, 130, 70, activation="gelu"),
    "batch_fc-no-bias": layers(600, 5, 3, bias=False, activation="relu"),
    "batch_fc-panels": layers(600, 80, 24, "bfloat16"),
    "batch_fc-shared-x": Program(
        partial(jax_ops.batch_fc, activation="tanh"), [(600, 20), (2, 20, 24), (2, 24)]
    ),
    "batch_fc-float32-weight": Program(narrowed, [(2, 600, 80), (2, 80, 24)]),
    "batch_fc-x-grad-alone": layers(9, 20, 20, constants=2),
    "cross_entropy": Program(with_aux, [(3, 17000)]),
    "linear_cross_entropy": Program(scored, [(3, 8), (9001, 8), (9001,)], "float16", constants=3),
    "linear_cross_entropy-gradient": Program(trained, [(3, 8), (300, 8)], "bfloat16"),
    "linear_cross_entropy-tail": Program(trained, [(3, 8), (300, 8)], "bfloat16"),
    "linear-distillation-tails": Program(odd_heads, [(3, 8), (131, 8), (131, 8)]),
    "top-k": Program(listed, [(3, 17000)]),
    "distillation-labels": Program(
        partial(labelled, temperature=2.0, student_soft_cap=3.0, teacher_soft_cap=2.0),
        [(6, 40), (6, 40), (6,)],
    ),
    "distillation-records": Program(
        partial(jax_ops.distillation_loss, beta=1.0, reduction="none"), [(2, 17000)] * 2
    ),
    "distillation-clusters": Program(
        jax_ops.distillation_loss, [(256, 4200)] * 2, "bfloat16", constants=1
    ),
    "ensemble-means-grad": Program(
        partial(jax_ops.segment_sigmoid_mean, lengths=[3, 0, 4], offsets=[4, 0, 1]), [(7,)]
    ),
    "ensemble-signed": Program(
        lambda x, w, **rest: jax_ops.ensemble_reduce(x, [3, 4], w, signed=True, **rest),
        [(7,), (2,)],
    ),
    "ensemble-in-order": Program(
        partial(streamed, offsets=np.arange(300) * 70), [(21000,), (300,)]
    ),
    "ensemble-few-models": Program(
        partial(streamed, offsets=np.arange(300) * 7919 % 9000), [(9100,), (300,)]
    ),
    "ensemble-unit-grad": Program(streamed, [(9000,), (300,)]),
    "kl_div-probabilities": Program(
        lambda x, t, **rest: jax_ops.kl_div(x - 2, t * t, eps=0.05, **rest), [(3, 9000)] * 2
    ),
    "kl_div-where": Program(
        partial(jax_ops.kl_div, log_target=True, where=np.arange(9) % 3 > 0), [(3, 9)] * 2
    ),
    "two-devices-attention": attention(9, 9, (4, 2), 8, "float32", sharded_axes=[2, 2, 2]),
    "two-devices-avg_pool3d": Program(
        partial(jax_ops.avg_pool3d, kernel_size=2, layout="NDHWC"), [(2, 4, 4, 8)], sharded_axes=[3]
    ),
    "two-devices-classes": Program(divided_classes, [(3, 16)] * 2, sharded_axes=[1, 1]),
    "two-devices-batch_fc": dataclasses.replace(layers(9, 5, 3), sharded_axes=[0, 0, 0]),
}


def noise(seed, shape, dtype):
    """Computed by the program, which keeps its file small."""
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32) + 1000 * seed + 1
    return jnp.sin((index * index * 40503 >> 8) % 6283 / 1000).reshape(shape).astype(dtype)


def results_and_gradients(program, implementation):
    operands = [noise(i, shape, program.dtype) for i, shape in enumerate(program.shapes)]
    if implementation == "xla":
        operands = [x.astype(jnp.float32) for x in operands]
    if program.sharded_axes:
        operands = [
            jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P(*[None] * axis, "x")))
            for x, axis in zip(operands, program.sharded_axes, strict=True)
        ]
    count = len(operands) - program.constants
    results, pullback = jax.vjp(
        lambda *x: program.function(*x, *operands[count:], implementation=implementation),
        *operands[:count],
    )
    return results, pullback(jax.tree.map(lambda x: noise(9, x.shape, x.dtype), results))


def save(program, path):
    def both():
        return [results_and_gradients(program, name) for name in ("cuda", "xla")]

    # Only the sharding of an argument or a result makes it a program for several devices.
    jitted = jax.jit(both, out_shardings=NamedSharding(MESH, P()) if program.sharded_axes else None)
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    with jax.default_matmul_precision("highest" if program.dtype == "float32" else "default"):
        export = jax.export.export(jitted, platforms=["cpu", "cuda"], disabled_checks=checks)
        path.write_bytes(export().serialize())


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No file names in the programs.
    emulator.build()
    harness.use_emulator()
    # At these small sizes too.
    fused.is_faster = fused.has_faster_gradient = lambda _, x, *__: x.factors.hard_weight is None
    linear._LEAST_LARGE_HEAD = 0
    for name, program in PROGRAMS.items():
        if not (FOLDER / f"{name}.bin").exists():
            save(program, FOLDER / f"{name}.bin")
