"""One program from jax.export serves every size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import HAS_GPU, TARGETS, random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from operator_table import assert_trees_close, train

import jax_ops

CHECKS = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
bind = functools.partial


def documents(q, k, v, sinks, **kw):
    ids = jnp.arange(q.shape[1]) // 30
    return jax_ops.sliding_window_attention(
        q, k, v, window=(300, 0), sinks=sinks, segment_ids=ids, **kw
    )


def decode(q, k, v, **kw):
    mask = jnp.arange(k.shape[1]) < 3
    return jax_ops.flax.attention_fn(window=(1, 0), **kw)(q, k, v, mask=mask)


def labelled(function):
    def loss(*operands, **kw):
        labels = jnp.zeros(operands[0].shape[:-1], int).at[0].set(-1)
        return function(*operands, labels=labels, hard_weight=0.3, **kw)

    return loss


def ensemble(x, weights, with_offsets=False, **kw):
    lengths = 1 + jnp.arange(weights.shape[0]) % 2
    offsets = jnp.arange(weights.shape[0])[::-1] if with_offsets else None
    return jax_ops.ensemble_reduce(x, lengths, weights, offsets=offsets, signed=True, **kw)


def masked(x, bias, **rest):
    options = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
    return jax_ops.dot_product_attention(x, x, x, bias, bias > -0.3, **options, **rest)


def ranged(x, **rest):
    return jax_ops.dot_product_attention(x, x, x, key_ranges=(1, jnp.arange(x.shape[1])), **rest)


def cross_entropy(x, **rest):
    loss, aux = jax_ops.cross_entropy(x, x.argmin(-1), label_smoothing=0.1, return_aux=True, **rest)
    return loss + aux.entropy


def linear_top_k(hidden, head, **rest):
    ids = jnp.broadcast_to(jnp.array([2, -1, 0]), hidden.shape)
    return jax_ops.linear_top_k_distillation_loss(hidden, head, -2.0 - ids, ids, **rest)


CALLS = {
    "attention": (
        bind(jax_ops.sliding_window_attention, window=(9, 2)),
        ["b, n, 2, 4", "b, n, 1, 4", "b, n, 1, 4"],
    ),
    "documents": (documents, [*["b, n, 2, 4"] * 3, "2"]),
    "packed": (bind(jax_ops.packed_sliding_window_attention, window=(None, 0)), ["b, n, 3, 2, 4"]),
    "decode": (decode, ["b, 1, 2, 4", "b, n + 2, 2, 4", "b, n + 2, 2, 4"]),
    "kl_div": (bind(jax_ops.kl_div, log_target=True, reduction="mean"), ["b, n"] * 2),
    "kl_div-where": (
        lambda x, t, **kw: jax_ops.kl_div(x, t, log_target=True, where=t < 0.3, **kw),
        ["b, n"] * 2,
    ),
    "distillation": (labelled(jax_ops.distillation_loss), ["b + 1, n"] * 2),
    "linear": (
        bind(jax_ops.linear_distillation_loss, chunk_size=50, reduction="none"),
        ["b, n, 3", "3, 5", "b, n, 2", "2, 5"],
    ),
    "masked": (masked, ["b, n, 2, 4", "n, n"]),
    "ranges": (ranged, ["b, n, 2, 4"]),
    "cross_entropy": (cross_entropy, ["b, 2, n"]),
    "linear-top-k": (linear_top_k, ["b, 3", "3, n"]),
    "linear-mean": (jax_ops.linear_distillation_loss, ["b, 3", "3, n"] * 2),
    "pooling": (
        bind(jax_ops.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        ["b, n, 4, n"],
    ),
    "pooling-same": (
        bind(jax_ops.avg_pool3d, kernel_size=3, stride=2, padding="SAME", layout="NDHWC"),
        ["b, 2 * n, 3, 4, b"],
    ),
    "pooling-dilated": (bind(jax_ops.avg_pool, kernel_size=[2], dilation=2), ["b, n"]),
    "pooling-adaptive": (bind(jax_ops.adaptive_avg_pool, output_size=(None, 8)), ["b, n"]),
    "batch_fc": (bind(jax_ops.batch_fc, activation="silu"), ["b, n, 3", "b, 3, 4", "b, 4"]),
    "batch_fc-shared": (jax_ops.batch_fc, ["n, 3", "b, 3, 4"]),
    "ensemble": (ensemble, ["b, 2 * n", "n"]),
    "ensemble-offsets": (bind(ensemble, with_offsets=True), ["b, n + 1", "n"]),
}


def operands_of(shapes, **sizes):
    return [random(i, eval(f"({s},)", sizes), scale=0.5) for i, s in enumerate(shapes)]


@pytest.mark.parametrize("name", CALLS)
def test_a_symbolic_batch_and_length(name):
    function, shapes = CALLS[name]
    scope = jax.export.SymbolicScope()
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "float32") for s in shapes
    ]
    with jax.default_matmul_precision("highest"):
        steps = [jax.jit(train(bind(function, implementation=x))) for x in ("cuda", "xla")]
        kernels, plain = (jax.export.export(x, disabled_checks=CHECKS)(*specs) for x in steps)
        assert "custom_call @jax_ops_" in kernels.mlir_module()
        assert "custom_call @jax_ops_" not in plain.mlir_module()
        least, larger = operands_of(shapes, b=1, n=3), operands_of(shapes, b=3, n=70)
        assert_trees_close(kernels.call(*least), plain.call(*least))
        for program in (kernels, plain):
            assert_trees_close(program.call(*larger), steps[1](*larger))


@pytest.mark.parametrize("has_ids", [False, True])
def test_the_one_pass_backward_at_a_symbolic_length(has_ids):
    attend = bind(jax_ops.sliding_window_attention, window=(None, 0), implementation="cuda")

    def loss(x):
        if not has_ids:
            return attend(x, x, x).sum()
        ids = jax.numpy.arange(x.shape[0]) // 300
        return attend(x[:70], x, x, segment_ids=(ids[-70:], ids), query_offset=1030).sum()

    step = jax.jit(jax.grad(loss))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n + 69, 1, 16"), "bfloat16")
    program = jax.export.export(step, disabled_checks=CHECKS)(spec)
    for tokens in (70, 1100) if HAS_GPU or has_ids else (70,):
        x = random(0, (tokens, 1, 16), "bfloat16")
        np.testing.assert_allclose(
            *(f(x).astype("float32") for f in (program.call, step)), 2**-6, 0.01
        )


@pytest.mark.skipif(HAS_GPU, reason="needs several devices, which the emulator has")
def test_a_symbolic_batch_on_several_devices():
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P("x"))
    pool = bind(jax_ops.avg_pool3d, kernel_size=2, implementation="cuda")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 2, 2, 2"), "float32")
    program = jax.export.export(jax.jit(pool, in_shardings=sharding), disabled_checks=CHECKS)(spec)
    x = random(0, (6, 2, 2, 2))
    assert_trees_close(program.call(jax.device_put(x, sharding)), pool(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax_ops.sliding_window_attention(x, x, x), "head sizes"),
        (lambda x: jax_ops.avg_pool3d(x, 3, 2, "SAME"), "padding 'SAME' depends on the symbolic"),
    ],
)
def test_what_cannot_be_symbolic_is_named(function, message):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, 4, n"), "float32")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(function, spec)
