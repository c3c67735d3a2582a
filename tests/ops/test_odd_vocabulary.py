"""The linear losses with each head cut into a bulk and a tail."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_fused_gradient as fused
import test_linear_losses as padded
from harness import HAS_GPU, kernel_results, random

import jax_ops

pytestmark = pytest.mark.usefixtures("tails_at_any_size")


@pytest.mark.parametrize(
    "case",
    [
        ("bfloat16", "none", 32, True),
        ("float32", "mean", None, False),
        ("float16", "none", None, False),
    ],
    ids=str,
)
def test_cross_entropy(case):
    padded.test_cross_entropy(*case)


def test_top_k():
    padded.test_top_k("float16", "sum", 32, 1.0)


def call(target, classes, implementation, hidden, embedding, bias, teacher):
    """A third of the labels and of the listed classes are in the tail."""
    rows = np.arange(len(hidden))
    labels = np.where(rows % 3, rows * 31 % classes, classes - 1 - rows % 2)
    options = {"labels": labels, "weights": rows % 5, "implementation": implementation}
    if target == "label":
        options |= {"label_smoothing": 0.1, "logits_soft_cap": 9.0}
        return jax_ops.linear_cross_entropy(hidden, embedding.T, head_bias=bias, **options)
    options |= {"hard_weight": 0.25, "chunk_size": 256}
    if target == "list":
        ids = np.stack([rows, rows + 500, classes - 1 - rows % 3], 1)
        return jax_ops.linear_top_k_distillation_loss(
            hidden, embedding.T, np.full(ids.shape, -2.0), ids, head_bias=bias, **options
        )
    options |= {"student_bias": bias, "beta": 0.5 * (target == "mixture")}
    return jax_ops.linear_distillation_loss(hidden, embedding.T, hidden, teacher.T, **options)


@pytest.mark.parametrize("target", ["label", "list", "dense", "mixture"])
@pytest.mark.parametrize(
    ("rows", "classes", "kernel"),
    [
        (7, 17003, "sm80/any_rows"),
        # The emulator would plan this kernel, and then run the other.
        *[pytest.param(6, 8259, "sm90/long_rows", marks=pytest.mark.hopper)] * HAS_GPU,
    ],
)
def test_long_rows(target, rows, classes, kernel, planned):
    """Whole numbers make the logits exact. The bias gives the tail much of the probability."""
    hidden, embedding, teacher = (
        random(i, (count, 8), scale=0.6).round() for i, count in enumerate([rows, classes, classes])
    )
    bias = np.float32(7 * (np.arange(classes) >= classes - 3))

    def step(implementation, *arrays):
        loss = functools.partial(call, target, classes, implementation)
        arrays = [x.astype("bfloat16" if implementation == "cuda" else "f") for x in arrays]
        value, gradients = jax.value_and_grad(loss, range(3 + (target == "mixture")))(*arrays)
        return value, loss(*arrays), *gradients

    arrays = hidden, embedding, bias, teacher
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(step, "xla"))(*arrays)
    for results in kernel_results(functools.partial(step, "cuda"), *arrays):
        np.testing.assert_allclose(results[:2], expected[:2], 1e-5)
        for got, want in zip(results[2:], expected[2:], strict=True):
            np.testing.assert_allclose(got.astype("f"), want, 0, 2**-6 * np.abs(want).max())
    assert kernel in planned


@fused.BOTH_GPUS
@pytest.mark.parametrize("classes", [259, 603])
def test_the_fused_gradient(folder, classes, planned, fused_at_any_size):
    hidden, head, bias, labels = fused.small_whole_numbers(classes=classes)
    bias[-3:], labels[:9] = 8, classes - 2
    hidden[270:280] *= 8
    fused.assert_matches_float32(planned, hidden, head, bias, labels, chunk_size=150)
    assert f"{folder}/fused_product" in planned


def test_a_traced_index_just_past_the_vocabulary_gives_nan():
    loss = functools.partial(jax_ops.linear_cross_entropy, implementation="cuda")
    padded.test_a_traced_index_just_past_an_odd_vocabulary_gives_nan(loss, "cuda")


def program_of(target, rows, classes, width):
    shapes = (rows, width), (classes, width), (classes,), (classes, width)
    step = jax.value_and_grad(functools.partial(call, target, classes, "cuda"), (0, 1))
    return jax.jit(step).lower(*(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes))


@pytest.mark.parametrize("target", ["label", "list", "dense"])
def test_no_head_is_padded(target):
    program = program_of(target, 400, 1001, 8).as_text()
    assert "student_tail" in program
    assert not re.search(r"stablehlo.pad.*-> tensor<(8x1024|1024x8)x", program)
