"""Cross-entropy and top-k distillation from hidden states, and the biases of all linear forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_cross_entropy as labelled
import test_distillation as dense
import test_top_k_distillation as listed
from harness import (
    FLOAT_TYPES,
    assert_accurate,
    assert_close,
    kernel_results,
    lowered_for_a_gpu,
    random,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from operator_table import assert_trees_close

import jax_ops
from jax_ops._losses import arguments

ROWS, CLASSES = (3, 21), 203


def model_of(seed, leading=(), dtype="float32", rows=ROWS):
    shapes = (*rows, 16), (16, CLASSES), (CLASSES,)
    return [random(seed + i, (*leading, *s), dtype, 0.7) for i, s in enumerate(shapes)]


def check(operator, answer, dtype, cotangent_shapes, models=1):
    """`answer(*logits, cotangents)` gives the results, and then the gradients of the logits."""

    def oracle(*arrays):
        triples = [arrays[3 * i : 3 * i + 3] for i in range(models)]
        outputs = answer(*(x @ w + b for x, w, b in triples), arrays[3 * models :])
        results = list(outputs[:-models])
        for (x, w, _), g in zip(triples, outputs[-models:], strict=True):
            results += [g @ w.T, np.einsum("abd,abv->dv", x, g), g.sum((0, 1))]
        return results

    def mapped(*arrays, implementation):
        return jax.vmap(functools.partial(operator, implementation=implementation))(*arrays)

    def mapped_oracle(*arrays):
        return [np.stack(x) for x in zip(*map(oracle, *arrays[:-1], *arrays[-1]), strict=True)]

    # Six problems at once, because the error of one scalar is luck and cannot be compared.
    operands = [x for i in range(models) for x in model_of(3 * i, (6,), dtype)]
    cotangents = [random(90 + i, (6, *shape)) for i, shape in enumerate(cotangent_shapes)]
    with jax.default_matmul_precision("highest"):
        assert_accurate(mapped, mapped_oracle, operands, cotangents, device=jax.devices()[0])


@pytest.mark.parametrize(
    ("dtype", "reduction", "chunk_size", "aux"),
    [
        *[(dtype, "none", 16, True) for dtype in FLOAT_TYPES],
        ("float16", "mean", 10, False),
        ("float32", "sum", 20, True),
        ("bfloat16", "none", None, False),
        ("float32", "mean", None, False),
    ],
)
def test_cross_entropy(dtype, reduction, chunk_size, aux):
    options = labelled.every_option(ROWS, CLASSES) | {"reduction": reduction}

    def operator(hidden, head, bias, **rest):
        rest |= {"head_bias": bias, "chunk_size": chunk_size, "return_aux": aux}
        loss = jax_ops.linear_cross_entropy(hidden, head, **options, **rest)
        return labelled.differentiable_results(loss)

    shapes = [ROWS if reduction == "none" else (), *[ROWS] * 2 * aux]
    check(operator, functools.partial(labelled.answer, **options), dtype, shapes)


@pytest.mark.parametrize(
    ("dtype", "reduction", "chunk_size", "beta"),
    [("float32", "none", None, 0.0), ("bfloat16", "mean", 10, 0.3), ("float16", "sum", 20, 1.0)],
)
def test_top_k(dtype, reduction, chunk_size, beta):
    options = listed.every_option(ROWS, CLASSES) | listed.teacher_of((*ROWS, CLASSES), 9)
    options |= {"reduction": reduction, "beta": beta}

    def operator(hidden, head, bias, **rest):
        rest |= {"head_bias": bias, "chunk_size": chunk_size}
        return [jax_ops.linear_top_k_distillation_loss(hidden, head, **options, **rest)]

    shapes = [ROWS if reduction == "none" else ()]
    check(operator, lambda x, c: listed.answer(x, *c, **options), dtype, shapes)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_default_chunks_are_joined_where_that_takes_no_memory(monkeypatch, reduction):
    monkeypatch.setattr(arguments, "_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(arguments, "_LEAST_CHUNK_ROWS", 32)
    options = labelled.every_option(ROWS, CLASSES) | {"reduction": reduction}

    def operator(hidden, head, bias, **rest):
        return [jax_ops.linear_cross_entropy(hidden, head, head_bias=bias, **options, **rest)]

    def has_all_logits(**rest):
        step = jax.grad(lambda *x: operator(*x, implementation="cuda", **rest)[0].sum(), 1)
        return "tensor<64x256x" in jax.jit(step).lower(*model_of(0, dtype="bfloat16")).as_text()

    assert has_all_logits() and not has_all_logits(chunk_size=32)
    shapes = [ROWS if reduction == "none" else ()]
    check(operator, functools.partial(labelled.answer, **options), "bfloat16", shapes)


def test_a_row_that_is_longer_than_a_lists_bitmap():
    """In place, a block has the whole row, and marks the listed classes 65,536 at a time."""
    hidden, head, ids = np.eye(2, dtype="f"), random(0, (2, 140000)), [[9, 65536, 139999]] * 2
    head[:, ids[0]] += 15

    def step(implementation):
        loss = functools.partial(
            jax_ops.linear_top_k_distillation_loss, implementation=implementation
        )
        return jax.value_and_grad(loss, 1)(hidden, head, [[-1, -2, -3]] * 2, ids)

    with jax.default_matmul_precision("highest"):
        assert_trees_close(step("cuda"), step("xla"))


def test_distillation_with_biases():
    def operator(*arrays, **rest):
        rest |= {"student_bias": arrays[2], "teacher_bias": arrays[5], "chunk_size": 16}
        return [jax_ops.linear_distillation_loss(*arrays[:2], *arrays[3:5], **rest)]

    check(operator, lambda s, t, c: dense.answer(s, t, *c), "float32", [()], models=2)


@pytest.mark.parametrize(
    ("dtype", "rows", "classes", "width", "heads"),
    [("bfloat16", 300, 1003, 72, 1), ("float16", 70, 8300, 16, 2), ("bfloat16", 5, 1, 8, 1)],
)
@pytest.mark.parametrize("has_options", [False, True])
def test_the_fused_product(fused_at_any_size, has_options, dtype, rows, classes, width, heads):
    """Small whole numbers make the logits exact, so the loss from logits is the answer."""
    shapes = (rows, width), (width, classes), (classes,)
    hidden, head, bias = (
        random(i, (heads, *x)).round().astype(dtype) for i, x in enumerate(shapes)
    )
    options = {"labels": np.arange(rows) * 37 % (classes + 1) - 1}
    if has_options:
        options = labelled.every_option((rows,), classes) | {"return_aux": True}
        hidden[:, options["weights"] == 0] = np.nan
    options["reduction"] = "none"

    def ours(hidden, head, bias):
        rest = {"head_bias": bias if has_options else None, "implementation": "cuda"}
        return jax_ops.linear_cross_entropy(hidden, head, **options, **rest)

    assert "dot_general" not in jax.jit(jax.vmap(ours)).lower(hidden, head, bias).as_text()
    logits = hidden.astype("f") @ head.astype("f") + has_options * bias[:, None].astype("f")
    expected = jax.vmap(functools.partial(jax_ops.reference.cross_entropy, **options))(logits)
    for results in kernel_results(jax.vmap(ours), hidden, head, bias):
        close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, equal_nan=False)
        jax.tree.map(close, results, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_several_devices_do_not_copy_the_head_for_each_row(fused_at_any_size, axis_type):
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (axis_type,))

    def lowered(*shardings):
        shapes = zip([(64, 8), (8, 24)], shardings or [None] * 2, strict=True)
        operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=x) for shape, x in shapes]
        loss = functools.partial(jax_ops.linear_cross_entropy, labels=np.zeros(64, int))
        return lowered_for_a_gpu(jax.jit(loss).trace(*operands))

    assert "jax_ops_linear_cross_entropy" in lowered()
    text = lowered(NamedSharding(mesh, P("x")), NamedSharding(mesh, P()))
    assert "jax_ops_cross_entropy" in text and "jax_ops_linear_cross_entropy" not in text


def test_a_head_that_only_an_inner_vmap_maps_is_not_copied_for_each_row(fused_at_any_size):
    loss = functools.partial(
        jax_ops.linear_cross_entropy, labels=np.arange(5), implementation="cuda"
    )
    mapped = jax.jit(jax.vmap(jax.vmap(loss, (None, 0)), (0, None)))
    hidden, heads = (random(0, x).round().astype("bfloat16") for x in [(2, 5, 8), (3, 8, 24)])
    assert "2x3x1x1x24x8xbf16" in mapped.lower(hidden, heads).as_text()
    expected = [[loss(x, head) for head in heads] for x in hidden]
    assert_close(mapped(hidden, heads), expected)


@pytest.fixture
def loss(implementation):
    with jax.default_matmul_precision("highest"):
        yield functools.partial(jax_ops.linear_cross_entropy, implementation=implementation)


def test_a_tied_head_and_the_prediction(loss):
    hidden, head, _ = model_of(0)
    labels = np.arange(63).reshape(ROWS) - 5

    def plain(hidden, head, labels, **options):
        return jax_ops.reference.cross_entropy(hidden @ head, labels, **options)

    def step(function):
        return jax.grad(lambda e: function(hidden, e.T, labels, return_aux=True), has_aux=True)(
            head.T
        )

    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(close, step(functools.partial(loss, chunk_size=8)), step(plain))


@pytest.mark.parametrize(("chunks", "has_loop"), [(8, False), (33, True)])
def test_a_large_head_stays_out_of_a_loop(chunks, has_loop):
    """XLA would transpose a tied one to carry it in."""

    def loss(hidden, embedding):
        labels = jnp.zeros(len(hidden), int)
        return jax_ops.linear_cross_entropy(
            hidden, embedding.T, labels, chunk_size=8, implementation="cuda"
        )

    operands = [jax.ShapeDtypeStruct((n, 128), jnp.bfloat16) for n in (8 * chunks, 2**15)]
    lines = jax.jit(jax.grad(loss, (0, 1))).lower(*operands).as_text().splitlines()
    assert any("stablehlo.while" in x and "128x32768xbf16" in x for x in lines) == has_loop


def test_a_float32_bias_beside_a_16_bit_head(loss):
    """In bfloat16, a sum of equal terms stops growing after 256 of them."""
    hidden, head = jnp.zeros((1001, 1), jnp.bfloat16), jnp.zeros((1, 2), jnp.bfloat16)
    labels = np.zeros(1001, int)
    gradient = jax.grad(lambda b: loss(hidden, head, labels, head_bias=b, reduction="sum"))
    assert_close(gradient(jnp.zeros(2)), [-500.5, 500.5])


def test_padding_may_hold_nan(loss):
    hidden, head, bias = model_of(0, rows=(9,))
    hidden[7], labels = np.nan, np.where(np.arange(9) == 7, -1, 3)
    gradients = jax.grad(lambda x: loss(*x[:2], labels, head_bias=x[2], chunk_size=4))(
        (hidden, head, bias)
    )
    assert all(np.isfinite(x).all() for x in gradients)


def test_a_traced_index_just_past_an_odd_vocabulary_gives_nan(loss, implementation):
    hidden, head, _ = model_of(0, rows=())
    top_k = functools.partial(jax_ops.linear_top_k_distillation_loss, implementation=implementation)
    assert np.isnan(jax.jit(loss)(hidden, head, CLASSES))
    assert np.isnan(jax.jit(top_k)(hidden, head, [-1.0], [CLASSES]))


@pytest.mark.parametrize(
    ("reduction", "chunk_size", "products"), [("none", 63, 3), ("none", 9, 4), ("mean", 9, 3)]
)
def test_how_often_the_logits_are_computed(reduction, chunk_size, products):
    options = {"reduction": reduction, "chunk_size": chunk_size, "implementation": "cuda"}
    step = jax.value_and_grad(
        lambda x: jax_ops.linear_cross_entropy(*x, np.zeros(ROWS, int), **options).sum()
    )
    assert jax.jit(step).lower(model_of(0)[:2]).as_text().count("stablehlo.dot_general") == products


def test_ten_times_the_rows_hold_no_more_logits(loss):
    def temporary_bytes(rows):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, 2), (2, 4096)]]
        step = jax.grad(lambda x: loss(*x, jnp.zeros(rows, int), chunk_size=128))
        return jax.jit(step).lower(shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10240) - temporary_bytes(1024) < 128 * 4096 * 4 / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": np.zeros((4, 3))}, ValueError, r"^hidden must be \[..., 2\] to match head"),
        ({"head": np.zeros(2)}, ValueError, "^head must be"),
        ({"head_bias": np.zeros((1, 5))}, ValueError, r"head_bias must have shape \(5,\)"),
        ({"head_bias": np.zeros(5, int)}, TypeError, "head_bias"),
        ({"labels": [0, 1, 2, 5]}, ValueError, "labels must be below the 5 classes"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"hidden": np.zeros((4, 2)), "head": np.zeros((2, 5)), "labels": [0] * 4}
    with pytest.raises(error, match=message):
        jax_ops.linear_cross_entropy(**arguments | change)
