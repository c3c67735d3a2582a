import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    HAS_GPU,
    IS_HOPPER,
    assert_accurate,
    assert_close,
    assert_same_bits,
    crossed,
    kernel_results,
    kernels_for_a_gpu,
    kernels_launched,
    lowered_for_a_gpu,
    random,
    with_gradients,
)

import jax_ops
from jax_ops._batch_fc import reference

TYPES = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "tf32": {"dtype": "float32"},
    "float32": {"dtype": "float32", "precision": "highest"},
    "float64": {"dtype": "float64"},
}


def activate(name, z):
    """The value and the derivative."""
    if name == "relu":
        return np.maximum(z, 0), z > 0
    if name == "silu":
        gate = 1 / (1 + np.exp(-z))
        return z * gate, gate + z * gate * (1 - gate)
    if name == "tanh":
        return np.tanh(z), np.cosh(z) ** -2
    if name == "sigmoid":
        return 1 / (1 + np.exp(-z)), np.cosh(z / 2) ** -2 / 4
    if name == "gelu":
        root = np.sqrt(2 / np.arccos(z.dtype.type(-1)))
        t = np.tanh(root * (z + 0.044715 * z**3))
        return z * (1 + t) / 2, (1 + t) / 2 + z * (1 - t * t) / 2 * root * (
            1 + 3 * 0.044715 * z * z
        )
    return z, 1


def check(
    slots,
    instances,
    inputs,
    outputs,
    *,
    dtype="float32",
    bias=True,
    slot_axis=0,
    activation=None,
    precision=None,
    shared=False,
    mixed=False,
):
    rows = (instances, slots) if slot_axis else (slots, instances)
    stored = "float32" if mixed else dtype
    operands = [
        random(0, (instances, inputs) if shared else (*rows, inputs), dtype),
        random(1, (slots, inputs, outputs), stored, inputs**-0.5),
    ]
    if bias:
        operands.append(random(2, (slots, outputs), stored))
    if activation == "relu":
        # On a coarse grid, so that no rounding can move a sum across the kink.
        operands = [(np.round(x.astype(float) * 4) / 4).astype(x.dtype) for x in operands]

    def oracle(x, *rest):
        *parameters, cotangent = rest
        weight, *biases = (p.astype(dtype).astype(p.dtype) if mixed else p for p in parameters)
        x = x[None] if shared else x.swapaxes(0, slot_axis)
        y, slope = activate(activation, x @ weight + (biases[0][:, None] if bias else 0))
        g = cotangent.swapaxes(0, slot_axis) * slope
        x_grad = g @ weight.swapaxes(1, 2)
        x_grad = x_grad.sum(0) if shared else x_grad.swapaxes(0, slot_axis)
        return y.swapaxes(0, slot_axis), x_grad, x.swapaxes(1, 2) @ g, *([g.sum(1)] if bias else [])

    operator = functools.partial(
        jax_ops.batch_fc,
        activation=activation,
        slot_axis=slot_axis,
        dtype=dtype if mixed else None,
        precision=precision,
    )
    tf32 = dtype == "float32" and not precision
    assert_accurate(operator, oracle, operands, random(3, (*rows, outputs), dtype), tf32=tf32)


@crossed(
    {
        "widths": [
            (1, 1),
            (9, 32),
            (11, 11),
            (10, 12),
            (96, 24),
            (64, 64),
            (48, 48),
            (16, 256),
            (150, 70),
        ],
        "kind": TYPES,
    }
)
def test_widths(kind, widths):
    check(3, 150, *widths, **TYPES[kind])


@pytest.mark.parametrize("widths", [(200, 252), (251, 197)], ids=str)
def test_a_wide_layer_in_several_tiles(widths):
    check(2, 230, *widths)


@pytest.mark.parametrize("slot_axis", [0, 1])
@pytest.mark.parametrize("widths", [(9, 3), (40, 8)], ids=str)
def test_a_wave_of_long_runs_and_then_short_ones(widths, slot_axis):
    slots = 200 if HAS_GPU else 4
    check(slots, 3001, *widths, slot_axis=slot_axis, dtype="bfloat16")


@pytest.mark.skipif(not IS_HOPPER, reason="for Hopper's panel kernel")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "sizes", [(140, 1000, 96, 24), (3, 50001, 128, 64), (2, 64, 16, 56), (200, 65, 48, 8)], ids=str
)
def test_panels_in_one_run_and_in_many(sizes, dtype):
    slots, instances, inputs, outputs = sizes
    x, weight = random(0, (slots, instances, inputs), dtype), random(1, (slots, *sizes[2:]), dtype)
    train = with_gradients(functools.partial(jax_ops.batch_fc, implementation="cuda"))
    cotangent = random(2, (slots, instances, outputs))
    assert "PanelBackward" in kernels_launched(train, (x, weight), cotangent)
    check(*sizes, dtype=dtype)
    check(*sizes, dtype=dtype, mixed=True)


@pytest.mark.skipif(not IS_HOPPER, reason="for Hopper's panel kernel")
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2)], ids=str)
@pytest.mark.parametrize("weight_axis", [0, None])
def test_panels_under_vmap_with_only_some_gradients(wanted, weight_axis):
    shapes = [(3, 2, 700, 80), (3, 2, 80, 16) if weight_axis == 0 else (2, 80, 16), (3, 2, 16)]
    # Small integers, whose sums are exact in any order.
    operands = [np.sign(random(i, shape, "float16")) for i, shape in enumerate(shapes)]
    cotangent = np.sign(random(3, (3, 2, 700, 16), "float16"))

    def loss(implementation, *arrays):
        layers = functools.partial(jax_ops.batch_fc, implementation=implementation)
        return (jax.vmap(layers, (0, weight_axis, 0))(*arrays) * cotangent).sum()

    got, expected = (
        jax.grad(functools.partial(loss, name), wanted)(*operands) for name in ("cuda", "xla")
    )
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.skipif(not IS_HOPPER, reason="for Hopper's panel kernel")
def test_panels_with_a_shared_input():
    layer = functools.partial(
        jax_ops.batch_fc, np.ones((700, 48), "float16"), implementation="cuda"
    )
    arguments = (random(0, (2, 48, 16), "float16"),), random(1, (2, 700, 16))
    assert "PanelBackward" in kernels_launched(with_gradients(layer), *arguments)


@pytest.mark.parametrize("instances", [1, 15, 513, 4000])
@pytest.mark.parametrize("slot_axis", [0, 1])
def test_any_number_of_instances(slot_axis, instances):
    check(2, instances, 9, 20, slot_axis=slot_axis, precision="highest")


@crossed(
    {
        "widths": [(13, 7), (64, 96), (130, 100)],
        "kind": ["bfloat16", "float32", "float64"],
        "activation": ["relu", "gelu", "silu"],
    }
)
def test_activations(activation, kind, widths):
    check(2, 70, *widths, activation=activation, slot_axis=1, **TYPES[kind])


@pytest.mark.parametrize(
    ("kind", "widths"),
    [("bfloat16", (13, 7)), ("float32", (64, 40)), ("float64", (5, 4)), ("tf32", (130, 100))],
    ids=str,
)
@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_saturating_activations(activation, kind, widths):
    check(2, 70, *widths, activation=activation, **TYPES[kind])


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_saturating_activations_at_both_ends_and_near_zero(activation):
    z = np.float32([-np.inf, -200, -15, -1e-20, 0, 1e-4, 15, 200, np.inf])
    layer = functools.partial(
        jax_ops.batch_fc, weight=[[[1.0]]], activation=activation, implementation="cuda"
    )
    with jax.default_matmul_precision("highest"):
        results = with_gradients(layer)((z[None, :, None],), np.ones((1, 9, 1)))
    for got, want in zip(results, activate(activation, z.astype(float)), strict=True):
        assert_close(got[0, :, 0], np.float32(want), 4e-6)


def test_a_sigmoid_keeps_its_slope_where_it_rounds_to_one(implementation):
    z, one = np.resize([-12, 0, 8, 12], (1, 512, 1)), jnp.ones((1, 1, 1), jnp.bfloat16)
    layer = functools.partial(jax_ops.batch_fc, activation="sigmoid", implementation=implementation)
    gradient = jax.grad(lambda x: layer(x, one, 0 * one[0]).sum())(z.astype(jnp.bfloat16))
    np.testing.assert_allclose(np.float64(gradient), activate("sigmoid", z)[1], rtol=2**-6)


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((9, 5), {"dtype": "float16", "activation": "gelu"}),
        ((32, 24), {"dtype": "bfloat16"}),
        ((32, 24), {"dtype": "bfloat16", "activation": "relu", "mixed": True}),
        ((20, 33), {"precision": "highest", "activation": "tanh", "bias": False}),
        ((16, 16), {"dtype": "float64"}),
        ((130, 100), {}),
        ((136, 104), {"dtype": "bfloat16", "activation": "silu", "mixed": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("slot_axis", [0, 1])
def test_a_shared_input(slot_axis, widths, options):
    check(3, 1100 if widths[0] < 100 else 70, *widths, slot_axis=slot_axis, shared=True, **options)


def whole_numbers(*shapes, dtype="float32"):
    """-1, 0 and 1, whose sums are exact in any order."""
    return [
        np.round(random(i, s, scale=0.6)).clip(-1, 1).astype(dtype) for i, s in enumerate(shapes)
    ]


@pytest.mark.parametrize("wanted", [(0,), (1, 2)], ids=str)
@pytest.mark.parametrize("in_axes", [(None, 0, 0), (0, None, None)], ids=str)
@pytest.mark.parametrize(
    ("inputs", "outputs", "slot_axis"), [(5, 3, 0), (48, 16, 0), (48, 16, 1)], ids=str
)
def test_a_shared_input_under_vmap(inputs, outputs, slot_axis, in_axes, wanted):
    shapes = (301, inputs), (2, inputs, outputs), (2, outputs)
    mapped = [s if axis is None else (3, *s) for s, axis in zip(shapes, in_axes, strict=True)]
    y_shape = (3, 301, 2, outputs) if slot_axis else (3, 2, 301, outputs)
    *operands, cotangent = whole_numbers(*mapped, y_shape, dtype="float16")

    def train(implementation):
        layer = functools.partial(
            jax_ops.batch_fc, slot_axis=slot_axis, implementation=implementation
        )

        def loss(*arrays):
            y = jax.vmap(layer, in_axes)(*arrays)
            return (y * cotangent).sum(), y

        return jax.grad(loss, wanted, has_aux=True)

    for got in kernel_results(train("cuda"), *operands):
        jax.tree.map(np.testing.assert_array_equal, got, train("xla")(*operands))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_shared_input_is_not_broadcast(implementation):
    layer = functools.partial(jax_ops.batch_fc, activation="relu", implementation=implementation)
    operands = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(32768, 17), (7, 17, 24)]]
    traced = jax.jit(jax.value_and_grad(lambda x: layer(*x).sum())).trace(operands)
    text = lowered_for_a_gpu(traced)
    assert ("custom_call @jax_ops_" in text) == (implementation is None)
    shapes = {tuple(sorted(map(int, s.split("x")))) for s in re.findall(r"<([\dx]+)xf32>", text)}
    assert (7, 24, 32768) in shapes and (7, 17, 32768) not in shapes


@pytest.mark.parametrize("slot_axis", [0, 1])
def test_a_gpu_takes_a_small_shared_input_slot_by_slot(slot_axis, monkeypatch):
    layer = functools.partial(jax_ops.batch_fc, slot_axis=slot_axis, implementation="xla")
    # In bfloat16, a sum of equal terms stops growing after 256 of them.
    x, weight = np.arange(6).reshape(3, 2).astype(jnp.bfloat16), jnp.ones((320, 2, 1), jnp.bfloat16)
    assert "batching_dims" in lowered_for_a_gpu(jax.jit(layer).trace(x, weight))

    monkeypatch.setattr(reference, "multiply", reference.multiply_by_slot)
    jax.clear_caches()
    y, pullback = jax.vjp(layer, x, weight)
    assert_close(y.swapaxes(0, slot_axis), np.tile([[1], [5], [9]], (320, 1, 1)))
    x_grad, weight_grad = pullback(jnp.ones_like(y))
    assert_close(x_grad, np.full((3, 2), 320))
    assert_close(weight_grad, np.tile([[6], [9]], (320, 1, 1)))
    jax.clear_caches()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3, 1500, 9, 5), {"dtype": "bfloat16", "activation": "silu"}),
        ((3, 150, 64, 40), {"dtype": "float16", "slot_axis": 1}),
        ((2, 3001, 40, 8), {"dtype": "bfloat16", "bias": False}),
        ((2, 70, 136, 104), {"dtype": "bfloat16"}),
        ((2, 70, 131, 101), {"dtype": "float16", "activation": "gelu"}),
    ],
    ids=str,
)
def test_float32_parameters_in_a_16_bit_layer(sizes, options):
    check(*sizes, mixed=True, **options)


@pytest.mark.parametrize("widths", [(3, 5), (48, 16), (136, 104)], ids=str)
def test_float32_parameters_are_rounded_and_their_gradients_are_not(widths):
    shapes = (2, 700, widths[0]), (2, *widths), (2, widths[1]), (2, 700, widths[1])
    x, weight, bias, cotangent = map(np.abs, whole_numbers(*shapes))
    cotangent *= 3  # The sums then pass 256, up to which bfloat16 holds every integer.
    layer = functools.partial(jax_ops.batch_fc, dtype=jnp.bfloat16, implementation="cuda")
    operands = x, weight * (1 + 2**-8), bias * (1 + 2**-8)
    for y, *gradients in kernel_results(with_gradients(layer), operands, cotangent):
        assert [a.dtype for a in (y, *gradients)] == [jnp.bfloat16, *[jnp.float32] * 3]
        np.testing.assert_array_equal(y, x @ weight + bias[:, None])
        np.testing.assert_array_equal(gradients[1], x.swapaxes(1, 2) @ cotangent)
        np.testing.assert_array_equal(gradients[2], cotangent.sum(1))


@pytest.mark.parametrize(
    ("types", "dtype"),
    [
        (("bfloat16", "bfloat16", "float32"), "float32"),
        (("float32", "float16", "float32"), jnp.bfloat16),
        (("float16", "float32", "bfloat16"), np.dtype(">f2")),
    ],
    ids=str,
)
def test_dtype_with_any_operand_types(implementation, types, dtype):
    exact = whole_numbers((2, 9, 4), (2, 4, 3), (2, 3))
    operands = [x.astype(name) for x, name in zip(exact, types, strict=True)]
    layer = functools.partial(jax_ops.batch_fc, dtype=dtype, implementation=implementation)
    y, *gradients = with_gradients(layer)(operands, np.ones((2, 9, 3)))
    assert [x.dtype.name for x in (y, *gradients)] == [np.dtype(dtype).name, *types]
    assert_close(y, exact[0] @ exact[1] + exact[2][:, None])


@pytest.mark.parametrize("widths", [(3, 5), (16, 8), (21, 14)], ids=str)
@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
def test_tiny_layers_that_start_at_every_alignment(kind, widths):
    check(4, 1201, *widths, activation="gelu", **TYPES[kind])


@pytest.mark.parametrize(
    ("instances", "widths", "options", "kernels"),
    [
        (16384, (4, 9), {}, {"forward", "backward"}),
        (16384, (9, 32), {}, {"backward"}),
        (16384, (9, 32), {"activation": "silu"}, {"backward"}),
        (200000, (2, 3), {"activation": "silu"}, {"forward", "backward"}),
        (200000, (2, 3), {"activation": "tanh"}, {"backward"}),
        (16384, (9, 32), {"precision": "highest"}, {"forward", "backward"}),
        (16383, (9, 32), {"activation": "silu"}, set()),
        (100, (256, 256), {}, {"backward"}),
        (1000, (256, 256), {}, set()),
    ],
)
def test_what_a_gpu_leaves_to_xla(instances, widths, options, kernels):
    operands = (
        random(0, (2, instances, widths[0])),
        random(1, (2, *widths)),
        random(2, (2, widths[1])),
    )
    arguments = operands, random(3, (2, instances, widths[1]))
    chosen, plain = (
        jax.jit(with_gradients(functools.partial(jax_ops.batch_fc, **options, implementation=name)))
        for name in (None, "xla")
    )
    for got, want in zip(chosen(*arguments), plain(*arguments), strict=True):
        assert np.linalg.norm(got - want) < 0.002 * np.linalg.norm(want)
    assert kernels_for_a_gpu(functools.partial(jax_ops.batch_fc, **options), *operands) == kernels


@pytest.mark.parametrize(("instances", "kernels"), [(1023, set()), (1024, {"backward"})])
def test_many_short_layers_are_left_to_xla(instances, kernels):
    shapes = [(500, instances, 16), (500, 16, 16)]
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    assert kernels_for_a_gpu(jax_ops.batch_fc, *operands) == kernels


@pytest.mark.parametrize("widths", [(13, 7), (130, 100)], ids=str)
def test_no_bias(widths):
    check(2, 70, *widths, bias=False, activation="silu")


@pytest.mark.parametrize("width", [10, 36, 200])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_each_gradient_alone_equals_all_together(activation, width):
    operands = random(0, (2, 40, width)), random(1, (2, width, 6)), random(2, (2, 6))

    def loss(*arrays):
        return jnp.sin(
            jax_ops.batch_fc(*arrays, activation=activation, implementation="cuda")
        ).sum()

    together = jax.grad(loss, (0, 1, 2))(*operands)
    for wanted in [*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)]:
        assert_same_bits(jax.grad(loss, wanted)(*operands), [together[i] for i in wanted])


def test_bias_gradient_reads_its_own_rows(implementation):
    layer = functools.partial(jax_ops.batch_fc, implementation=implementation)
    operands = jnp.zeros((2, 3, 4)), jnp.zeros((2, 4, 2)), jnp.zeros((2, 2))
    assert_close(
        with_gradients(layer)(operands, jnp.arange(1.0, 13).reshape(2, 3, 2))[3],
        [[9, 12], [27, 30]],
    )


def test_highest_precision_has_no_tf32(implementation):
    x = jnp.full((1, 64, 64), 1 + 2**-12)
    y = jax_ops.batch_fc(x, jnp.eye(64)[None], precision="highest", implementation=implementation)
    assert (y == 1.000244140625).all()


@pytest.mark.parametrize("kind", ["bfloat16", "tf32", "float32"])
def test_a_special_value_stays_in_its_row(kind):
    dtype, precision = TYPES[kind]["dtype"], TYPES[kind].get("precision")
    x = jnp.ones((2, 20, 9), dtype).at[0, 3, 0].set(jnp.inf).at[1, 19, 8].set(jnp.nan)
    y = jax_ops.batch_fc(x, jnp.ones((2, 9, 5), dtype), precision=precision, implementation="cuda")
    assert_close(y, np.asarray(x, float).sum(-1, keepdims=True).repeat(5, -1))


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty(implementation, shape):
    s, n, i, o = shape
    layer = functools.partial(jax_ops.batch_fc, implementation=implementation)
    operands = jnp.ones((s, n, i)), jnp.ones((s, i, o)), jnp.ones((s, o))
    outputs = with_gradients(layer)(operands, jnp.ones((s, n, o)))
    for got, like, value in zip(outputs, (outputs[0], *operands), (i + 1, o, n, n), strict=True):
        assert_close(got, np.full(like.shape, value))

    shared = with_gradients(layer)((jnp.ones((n, i)), *operands[1:]), jnp.ones((s, n, o)))
    assert_close(shared[1], np.full((n, i), s * o))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros(3)}, ValueError, "x must be"),
        ({"x": np.zeros((5, 4))}, ValueError, r"x must be .* or \[instances, 3\]"),
        ({"x": np.zeros((2, 5, 4))}, ValueError, r"x must be \[2, instances, 3\]"),
        ({"slot_axis": 1}, ValueError, r"x must be \[instances, 2, 3\]"),
        ({"slot_axis": 2}, ValueError, "slot_axis"),
        ({"weight": np.zeros((3, 4))}, ValueError, "weight"),
        ({"weight": np.zeros((2, 3, 4), np.int8)}, TypeError, "weight"),
        ({"bias": np.zeros(4)}, ValueError, "bias"),
        ({"activation": "elu"}, ValueError, "activation"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be"),
        ({"dtype": "half-float"}, TypeError, "dtype must be"),
        ({"activation": jax.nn.relu}, ValueError, "activation"),
        ({"precision": 3.5}, ValueError, "precision"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jax_ops.batch_fc(**{"x": np.zeros((2, 5, 3)), "weight": np.zeros((2, 3, 4))} | change)


@pytest.mark.parametrize("instances", [100, 2000], ids=["always-on-xla", "on-xla-unless-mapped"])
def test_a_layer_that_xla_runs_has_jvp(instances):
    operands = random(0, (2, instances, 3)), random(1, (2, 3, 4))
    layer = functools.partial(jax_ops.batch_fc, activation="silu", precision="highest")
    actual, expected = (
        jax.jvp(functools.partial(layer, implementation=name), operands, operands)[1]
        for name in (None, "xla")
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
