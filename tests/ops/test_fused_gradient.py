"""The gradient of `linear_cross_entropy` from the fused product, which stores exponentials."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_cross_entropy as labelled
from harness import kernel_results, random
from test_linear_losses import CLASSES, ROWS, check

import jax_ops

pytestmark = pytest.mark.usefixtures("fused_at_any_size")


@pytest.mark.parametrize(
    ("reduction", "chunk_size", "has_options"), [("mean", 10, False), ("none", 32, True)]
)
def test_accuracy(reduction, chunk_size, has_options, planned):
    options = labelled.every_option(ROWS, CLASSES) | {"reduction": reduction, "label_smoothing": 0}
    if not has_options:
        options = {name: options[name] for name in ("labels", "reduction")}

    def operator(hidden, head, bias, **rest):
        rest |= {"head_bias": bias, "chunk_size": chunk_size}
        return [jax_ops.linear_cross_entropy(hidden, head, **options, **rest)]

    shapes = [ROWS if reduction == "none" else ()]
    check(operator, functools.partial(labelled.answer, **options), "bfloat16", shapes)
    assert "sm80/fused_gradient" in planned


def small_whole_numbers(rows=300, classes=603, width=72):
    """They make the logits exact."""
    shapes = (rows, width), (width, classes), (classes,)
    arrays = [random(i, shape, scale=0.6).round() for i, shape in enumerate(shapes)]
    return *arrays, np.arange(rows) * 37 % (classes + 1) - 1


def assert_matches_float32(planned, hidden, head, bias, labels, reduce=lambda x: x[0], **options):
    """`reduce` makes a scalar of the loss and its aux."""
    options = {"reduction": "sum", "return_aux": True, "chunk_size": 300} | options

    def loss(implementation, hidden, head, bias):
        rest = {"head_bias": bias, "implementation": implementation}
        return reduce(jax_ops.linear_cross_entropy(hidden, head, labels, **options, **rest))

    ours, plain = (jax.grad(functools.partial(loss, x), (0, 1, 2)) for x in ("cuda", "xla"))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(plain)(hidden, head, bias))
    for results in kernel_results(ours, hidden.astype("bfloat16"), head.astype("bfloat16"), bias):
        for got, want in zip(results, expected, strict=True):
            allowed = 2**-7 * np.abs(want).max()
            np.testing.assert_allclose(got.astype("f"), want, 0, allowed, equal_nan=False)
    assert "sm80/fused_gradient" in planned


BOTH_GPUS = pytest.mark.parametrize(
    "folder",
    [
        pytest.param("sm80", marks=pytest.mark.portable),
        pytest.param("sm90", marks=pytest.mark.hopper),
    ],
)


@BOTH_GPUS
def test_rows_whose_guess_is_far_off(folder, planned):
    """Only the second tile of rows has any. One label is masked, and padding holds NaN."""
    hidden, head, bias, labels = small_whole_numbers()
    hidden[270:280] *= 8
    bias[[0, labels[290]]] = -np.inf
    hidden[labels < 0] = np.nan
    assert_matches_float32(planned, hidden, head, bias, labels)
    assert f"{folder}/fused_product" in planned


@BOTH_GPUS
def test_the_log_sum_exp_may_cancel_the_softmax(folder, planned):
    """What is left is the gradient of the labels' logits alone, and every third row has none."""

    def reduce(results):
        return ((results[0] - results[1].logsumexp) * (np.arange(600) % 3)).sum()

    model = small_whole_numbers(600, 70, 8)
    assert_matches_float32(planned, *model, reduce, reduction="none", logits_soft_cap=5.0)
    assert f"{folder}/fused_product" in planned


@pytest.mark.parametrize(
    "options",
    [{"weights": 1e30}, {"weights": 1e-25}, {"temperature": 1e-6}, {"temperature": 1e6}],
    ids=str,
)
def test_extreme_factors(options, planned):
    assert_matches_float32(planned, *small_whole_numbers(20, 30, 8), **options)


def test_a_bad_traced_label_gives_nan():
    hidden, head = (x.astype("bfloat16") for x in small_whole_numbers(4, 11, 8)[:2])
    loss = functools.partial(jax_ops.linear_cross_entropy, implementation="cuda")
    for gradient in kernel_results(jax.grad(loss), hidden, head, np.array([0, 11, 2, 2**31 - 1])):
        assert np.isnan(gradient.astype("f")).all(1).tolist() == [False, True, False, True]


def test_second_derivatives():
    hidden, head, _, labels = small_whole_numbers(6, 11, 8)

    def curvature(dtype, implementation):
        def loss(x):
            arrays = x.astype(dtype), head.astype(dtype)
            return jax_ops.linear_cross_entropy(*arrays, labels, implementation=implementation)

        return jax.jit(jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), hidden)))(hidden)

    expected = curvature("float32", "xla")
    allowed = 2**-5 * np.abs(expected).max()
    np.testing.assert_allclose(curvature("bfloat16", "cuda"), expected, 0, allowed)
