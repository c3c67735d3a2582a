import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_distillation as dense
from harness import FLOAT_TYPES, HAS_GPU, assert_accurate, assert_close, crossed, random
from test_distillation import BETAS, SHAPES, log_softmax

import jax_ops


def answer(student, cotangent, *, teacher_log_probs, teacher_ids, renormalize=False, **options):
    """The loss and its gradient, from a dense teacher that spreads the rest as the student does.

    That has the same divergence. Where the rest is held fixed, it has the same gradient too.
    """
    temperature, cap = options.get("temperature", 1), options.get("student_soft_cap")
    x = np.where(np.isinf(student), student, cap * np.tanh(student / cap)) if cap else student
    teacher = np.empty_like(student)
    for row in np.ndindex(student.shape[:-1]):
        used = teacher_ids[row] >= 0
        ids, listed = teacher_ids[row][used], teacher_log_probs[row][used].astype(x.dtype)
        teacher[row] = x[row] / temperature
        teacher[row][ids] = -np.inf
        rest = 0 if renormalize else max(0, 1 - np.exp(listed).sum())
        has_others = np.isfinite(teacher[row]).any()
        teacher[row] = log_softmax(teacher[row]) + np.log(rest) if has_others else -np.inf
        teacher[row][ids] = listed
    return dense.answer(student, teacher * temperature, cotangent, **options)[:2]


def teacher_of(shape, k, dtype="float32"):
    """Lists in no order, with a quarter of the mass outside, and in some rows unused slots."""
    rng = np.random.default_rng(4)
    ids = np.empty((*shape[:-1], k), int)
    for row in np.ndindex(shape[:-1]):
        ids[row] = rng.choice(shape[-1], k, replace=False)
    log_probs = log_softmax(random(1, ids.shape, "float64", 2.0)) + np.log(0.75)
    is_unused = (rng.random(ids.shape) < 0.1) & (np.arange(k) > 0)
    return {
        "teacher_log_probs": np.where(is_unused, np.nan, log_probs).astype(dtype),
        "teacher_ids": np.where(is_unused, -1, ids),
    }


def check(shape, k, dtype="float32", *, change=lambda x, _: x, cotangent=None, **options):
    options = teacher_of(shape, k) | {"reduction": "none"} | options
    student = change(random(0, shape, "float64", 3.0), options["teacher_ids"])
    assert_accurate(
        functools.partial(jax_ops.top_k_distillation_loss, **options),
        functools.partial(answer, **options),
        [student.astype(jnp.dtype(dtype))],
        random(2, shape[:-1]) if cotangent is None else np.float32(cotangent),
        # Where the rest has most of the mass, its gradient in reverse KL is a small difference.
        conditioning=8 if options.get("beta") == 1 else 1,
    )


def every_option(rows, classes):
    options = dense.every_option(rows, classes)
    del options["teacher_soft_cap"]
    return options


@crossed({"beta": BETAS, "shape": SHAPES})
def test_divergences(shape, beta):
    check(SHAPES[shape], 20, "bfloat16" if shape == "long" else "float32", beta=beta)


@pytest.mark.parametrize(
    ("shape", "dtype", "beta"),
    [("medium", dtype, BETAS[i % 3]) for i, dtype in enumerate(FLOAT_TYPES)]
    + [("short", "float32", 0.3), ("split", "float16", 0.0)]
    + [("long", dtype, 0.3) for dtype in FLOAT_TYPES * HAS_GPU],
)
def test_every_option_together(shape, dtype, beta):
    *rows, classes = shape = SHAPES[shape]
    check(shape, 30, dtype, beta=beta, **every_option(rows, classes))


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((20, 2), 1),
        ((20, 200), 128),
        ((20, 200), 129),
        ((2048, 300), 5),
        ((20, 1500), 1024),
        ((4, 262144), 1024),
        *[((256, 66000), 64)] * HAS_GPU,  # For the CPU, test_linear_losses.py has such a row.
    ],
    ids=str,
)
def test_any_length_of_list_and_row(shape, k):
    check(shape, k, "bfloat16")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gradient_that_the_forward_writes(shape):
    *rows, classes = SHAPES[shape]
    options = teacher_of(SHAPES[shape], 30) | every_option(rows, classes) | {"reduction": "sum"}
    assert_accurate(
        jax.value_and_grad(functools.partial(jax_ops.top_k_distillation_loss, **options)),
        lambda x, _: answer(x, np.ones(()), **options),
        [random(0, SHAPES[shape], "bfloat16", 3.0)],
        None,
    )


@pytest.mark.parametrize(("reduction", "cotangent"), [("mean", 1.0), ("sum", -0.3)])
def test_reductions(reduction, cotangent):
    check(
        (30, 700), 9, "bfloat16", cotangent=cotangent, reduction=reduction, **every_option(30, 700)
    )


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_renormalize(beta):
    check((30, 700), 9, beta=beta, renormalize=True)


def raise_listed(by, x, ids):
    return x + by * (np.arange(x.shape[-1]) == ids[..., None]).any(-2)


@pytest.mark.parametrize(("by", "beta"), [*itertools.product([30, 200], BETAS), (-200, 0.0)])
def test_the_student_has_nearly_all_its_mass_on_one_side(by, beta):
    check((30, 700), 9, change=functools.partial(raise_listed, by), beta=beta)


@pytest.fixture
def loss(implementation):
    return functools.partial(jax_ops.top_k_distillation_loss, implementation=implementation)


def test_a_confident_teachers_rest_keeps_its_digits(loss):
    expected = 0.5 * np.log(0.5) + 0.5 * np.log(0.5 / 1e-12)
    assert_close(loss([0, 0], [-1e-12], [1], beta=1.0), expected)


@crossed({"beta": BETAS, "classes": [1, 50]})
def test_a_list_of_every_class_is_a_dense_teacher(loss, classes, beta):
    student, teacher = (random(seed, (40, classes)) for seed in (0, 1))
    log_probs, ids = jax.lax.top_k(jax.nn.log_softmax(teacher / 2), classes)
    options = {"beta": beta, "temperature": 2.0}
    got = jax.value_and_grad(loss)(student, log_probs, ids, **options)
    want = jax.value_and_grad(jax_ops.reference.distillation_loss)(student, teacher, **options)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-7), got, want)


@pytest.mark.parametrize("beta", BETAS)
def test_neither_has_any_mass_outside_the_list(loss, beta):
    student = np.float32([1, -np.inf, 1, -np.inf])
    value, gradient = jax.value_and_grad(loss)(
        student, [-1, -1], [2, 0], renormalize=True, beta=beta
    )
    np.testing.assert_allclose([value, *gradient], 0, atol=1e-7)


def test_only_one_has_mass_outside_the_list(loss):
    assert loss([0, -np.inf], [-1], [0]) == np.inf
    assert loss([0, 0], [0], [0], beta=1.0) == np.inf
    assert_close(loss([0, 0], [0.1], [0]), np.log(2))  # A sum above 1 is scaled down.
    assert loss([0, 0], [np.nan], [-1]) == 0


@pytest.mark.parametrize("classes", [5, 40003])
@pytest.mark.parametrize("hard_weight", [0, 1])
def test_traced_ids_that_are_out_of_range_or_repeated_give_nan(loss, classes, hard_weight):
    ids = np.int32([[0, classes], [3, 3], [2**31 - 1, 1], [-1, -1], [3, 3]])
    options = {"labels": [0, 0, 0, 0, -1], "hard_weight": hard_weight, "reduction": "none"}

    @jax.jit
    def step(x, ids):
        rows, pullback = jax.vjp(lambda x: loss(x, -np.ones((5, 2)), ids, **options), x)
        return rows[:, None], *pullback(jnp.ones(5))

    for x in step(random(0, (5, classes)), ids):
        assert np.isnan(x[:3]).all() and np.isfinite(x[3:]).all()


@pytest.mark.parametrize("beta", BETAS)
def test_what_has_no_share_is_not_read(loss, beta):
    student, log_probs = np.float32([[0, 0], [np.nan, 0]]), np.full((2, 1), np.nan)
    options = {"labels": [0, 0], "weights": [1, 0], "hard_weight": 1, "beta": beta}
    value, gradient = jax.value_and_grad(loss)(student, log_probs, [[0], [7]], **options)
    assert_close(value, np.log(2))
    assert_close(gradient, [[-0.5, 0.5], [0, 0]])


def test_the_teacher_is_a_constant_and_the_temperature_is_not(loss):
    def of(temperature, log_probs):
        return loss([0, 2], log_probs, [0], temperature=temperature)

    gradients = jax.grad(of, (0, 1))(1.0, np.log([0.5]))
    # The loss is t^2 ln(cosh(1 / t)).
    assert_close(gradients[0], 2 * np.log(np.cosh(1)) - np.tanh(1), 1e-5)
    assert gradients[1] == 0


def test_a_longer_list_than_the_kernels_take():
    arguments = np.zeros(2000), np.full(1025, -np.log(2000)), np.arange(1025)
    assert abs(jax_ops.top_k_distillation_loss(*arguments)) < 1e-6
    with pytest.raises(ValueError, match="up to 1,024 classes"):
        jax_ops.top_k_distillation_loss(*arguments, implementation="cuda")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_log_probs": [-1, -1]}, ValueError, r"teacher_log_probs must be \[1, k\]"),
        ({"teacher_log_probs": [[]], "teacher_ids": [[]]}, ValueError, "with k > 0"),
        ({"teacher_ids": [[0]]}, ValueError, "teacher_ids must have the shape"),
        ({"teacher_ids": [[0.5, 1.0]]}, TypeError, "teacher_ids"),
        ({"teacher_ids": [[0, 3]]}, ValueError, "teacher_ids must be below the 3 classes"),
        ({"teacher_ids": [[1, 1]]}, ValueError, "teacher_ids must be distinct .* 1 twice"),
        ({"renormalize": 0.5}, TypeError, "renormalize"),
        ({"beta": 2}, ValueError, "beta"),
        ({"hard_weight": 0.5}, ValueError, "hard_weight needs labels"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"teacher_log_probs": [[-1, -1]], "teacher_ids": [[0, 1]]} | change
    with pytest.raises(error, match=message):
        jax_ops.top_k_distillation_loss(np.zeros((1, 3)), **arguments)
