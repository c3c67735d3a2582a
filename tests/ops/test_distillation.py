import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    FLOAT_TYPES,
    HAS_GPU,
    assert_accurate,
    assert_close,
    crossed,
    kernel_results,
    random,
)

import jax_ops

BETAS = [0.0, 1.0, 0.3]


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def answer(
    student,
    teacher,
    cotangent,
    *,
    temperature=1.0,
    beta=0.0,
    weights=None,
    labels=None,
    hard_weight=0.0,
    student_soft_cap=None,
    teacher_soft_cap=None,
    reduction="mean",
):
    """The loss and the gradients of both models' logits."""
    weights = np.ones(student.shape[:-1]) if weights is None else weights
    weights = (weights if labels is None else weights * (labels >= 0)).astype(student.dtype)
    weights = weights / weights.sum() if reduction == "mean" else weights

    def capped(x, cap):
        x = np.where(weights[..., None] == 0, 0, x)
        return (
            (np.where(np.isinf(x), x, cap * np.tanh(x / cap)), np.cosh(x / cap) ** -2)
            if cap
            else (x, 1)
        )

    def kl(log_a, log_b):
        """The divergence, and its gradient by the logits of a."""
        a, ratio = np.exp(log_a), np.where(np.isinf(log_a), 0, log_a - log_b)
        value = (a * ratio).sum(-1, keepdims=True)
        return value[..., 0], a * (ratio - value)

    (s, s_slope), (t, t_slope) = (
        capped(student, student_soft_cap),
        capped(teacher, teacher_soft_cap),
    )
    log_q, log_p = log_softmax(s / temperature), log_softmax(t / temperature)
    q, p = np.exp(log_q), np.exp(log_p)
    if beta == 0:
        (divergence, t_grad), s_grad = kl(log_p, log_q), q - p
    elif beta == 1:
        (divergence, s_grad), t_grad = kl(log_q, log_p), p - q
    else:
        beta = s.dtype.type(beta)
        log_m = np.logaddexp(log_p + np.log(beta), log_q + np.log(1 - beta))
        (from_p, t_grad), (from_q, s_grad) = kl(log_p, log_m), kl(log_q, log_m)
        divergence, t_grad, s_grad = (
            beta * from_p + (1 - beta) * from_q,
            beta * t_grad,
            (1 - beta) * s_grad,
        )
    soft = (1 - hard_weight) * temperature
    rows, s_grad, t_grad = soft * temperature * divergence, soft * s_grad, soft * t_grad
    if labels is not None:
        is_label = np.arange(s.shape[-1]) == labels[..., None]
        rows = rows - hard_weight * np.where(is_label, log_softmax(s), 0).sum(-1)
        s_grad = s_grad + hard_weight * (np.exp(log_softmax(s)) - is_label)
    scale = (weights * cotangent)[..., None]
    rows = weights * rows
    return (
        rows if reduction == "none" else rows.sum(),
        scale * s_grad * s_slope,
        scale * t_grad * t_slope,
    )


def check(
    shape, types=("float32", "float32"), *, change=None, cotangent=None, reduction="none", **options
):
    student, teacher = random(0, shape, "float64", 3.0), random(1, shape, "float64", 3.0)
    if change:
        student, teacher = change(student, teacher)
    operands = [
        x.astype(jnp.dtype(dtype)) for x, dtype in zip((student, teacher), types, strict=True)
    ]
    cotangent = random(2, shape[:-1]) if cotangent is None else np.float32(cotangent)
    options["reduction"] = reduction
    operator = functools.partial(jax_ops.distillation_loss, **options)
    assert_accurate(operator, functools.partial(answer, **options), operands, cotangent)


def check_student(shape, dtype, **options):
    """As `check`, without the teacher's gradient."""
    student, teacher = (random(seed, shape, dtype, 3.0) for seed in (0, 1))
    options["reduction"] = "none"

    def loss(s, **rest):
        # Or XLA would spend minutes working out a large teacher's softmax as it compiles.
        hidden = jax.lax.optimization_barrier(teacher)
        return jax_ops.distillation_loss(s, hidden, **options, **rest)

    assert_accurate(
        loss,
        lambda s, cotangent: answer(s, teacher.astype(s.dtype), cotangent, **options)[:2],
        [student],
        random(2, shape[:1]),
    )


def every_option(rows, classes):
    rng = np.random.default_rng(3)
    return {
        "temperature": 2.0,
        "weights": (rng.integers(0, 4, rows) / 2).astype(np.float32),
        "labels": np.where(rng.random(rows) < 0.2, -100, rng.integers(0, classes, rows)),
        "hard_weight": 0.25,
        "student_soft_cap": 8.0,
        "teacher_soft_cap": 6.0,
    }


# A few lanes to a row; a block; a cluster on Hopper; several blocks.
SHAPES = {"short": (7, 43, 37), "medium": (40, 3001), "long": (260, 20001), "split": (12, 40003)}
if not HAS_GPU:  # The emulator has no clusters, and a block takes such a row in as many steps.
    SHAPES["long"] = (20, 16001)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("shape", SHAPES)
def test_divergences(shape, beta):
    check(SHAPES[shape], beta=beta, temperature=2.0)


@crossed({"beta": BETAS, "shape": SHAPES})
def test_every_option_together(shape, beta):
    *rows, classes = SHAPES[shape]
    check(SHAPES[shape], ("bfloat16", "bfloat16"), beta=beta, **every_option(rows, classes))


@pytest.mark.parametrize("shape", [(64, 50), (20, 5001)], ids=str)
@pytest.mark.parametrize(
    "types",
    [(t, t) for t in FLOAT_TYPES] + [("bfloat16", "float32"), ("float32", "float16")],
    ids="-".join,
)
def test_types(types, shape):
    check(shape, types, beta=1.0 if types[0] == "float32" else 0.0)


@pytest.mark.parametrize(
    ("dtype", "beta", "labelled"),
    [("float32", 0, True), ("bfloat16", 0, False), ("bfloat16", 1, True), ("float16", 0.3, False)],
)
@pytest.mark.parametrize(
    "shape", [(600, 4203), (256, 140001)] if HAS_GPU else [(20, 4203)], ids=str
)
def test_the_students_gradient_alone(shape, dtype, beta, labelled):
    """The usual call. On Hopper it has its own path, and a cluster takes one row after another."""
    options = every_option(shape[:1], shape[1]) if labelled else {}
    options = {name: value for name, value in options.items() if not name.endswith("cap")}
    check_student(shape, dtype, beta=beta, **options)


@pytest.mark.parametrize("beta", BETAS[1:])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_students_gradient_alone_of_other_divergences(dtype, beta):
    """With no labels, Hopper has paths for these too."""
    check_student((600 if HAS_GPU else 10, 4203), dtype, beta=beta)


def test_jensen_shannon_with_no_gradient():
    student, teacher = (random(seed, SHAPES["long"], "bfloat16", 3.0) for seed in (0, 1))
    options = {"beta": 0.3, "reduction": "none"}
    expected = answer(np.float64(student), np.float64(teacher), 1, **options)[0]
    loss = functools.partial(jax_ops.distillation_loss, **options, implementation="cuda")
    for got in kernel_results(loss, student, teacher):
        assert_close(got, expected, 1e-5)


@pytest.mark.parametrize("temperature", [1.0, 2.0, 3.0, 4.0])
def test_labels_at_whole_temperatures(temperature):
    """On Hopper, some of these take the hard exponentials as powers of the soft ones."""
    shape = (300 if HAS_GPU else 10, 4203)
    labels = np.arange(shape[0]) * 13
    check_student(shape, "bfloat16", temperature=temperature, labels=labels, hard_weight=0.5)


@pytest.mark.parametrize("classes", [2, 3, 8, 100, 513, 4096, 16383])
def test_any_vocabulary(classes):
    check((33, classes))


@crossed(
    {
        "cotangent": [1.0, 0.3],
        "reduction": ["mean", "sum"],
        "shape": [(90, 37), (30, 5001), (12, 17000)],
    }
)
def test_reductions(shape, reduction, cotangent):
    check(shape, reduction=reduction, cotangent=cotangent, **every_option(shape[0], shape[1]))


def mask_both(student, teacher):
    masked = random(4, student.shape) > 0
    masked[:, : student.shape[1] // 2] = True
    masked[:, -1] = False
    return np.where(masked, -np.inf, student), np.where(masked, -np.inf, teacher)


CHANGES = {
    "nearly-agree": lambda s, t: (t + s / 300, t),
    "large": lambda s, t: (s + 3e4, t - 1e4),
    "peaked": lambda s, t: (s * 4, t * 4),
    "masked": mask_both,
    "masked-by-a-large-number": lambda s, t: [np.maximum(x, -1e30) for x in mask_both(s, t)],
}


@pytest.mark.parametrize("classes", [60, 5001])
@crossed({"beta": BETAS, "change": CHANGES})
def test_hard_logits(classes, change, beta):
    student, teacher = (
        x.astype(np.float32)
        for x in CHANGES[change](*(random(s, (48, classes), "float64", 3.0) for s in (0, 1)))
    )
    cotangent = random(2, (48,))
    options = {"beta": beta, "temperature": 1.5, "reduction": "none"}
    operator = functools.partial(jax_ops.distillation_loss, **options)
    # In these two, any float32 answer is a small difference of larger numbers.
    conditioning = {"nearly-agree": 1e4, "peaked": 1e2}.get(change, 1)
    assert_accurate(
        operator,
        functools.partial(answer, **options),
        [student, teacher],
        cotangent,
        conditioning=conditioning,
    )


def test_masked_classes_stay_masked_under_a_cap():
    check((48, 70), change=mask_both, student_soft_cap=5.0, teacher_soft_cap=5.0)


@pytest.mark.parametrize("beta", BETAS)
def test_confident_models_over_a_real_vocabulary(beta):
    top = 22 * (np.arange(50257) == 100 * np.arange(32)[:, None])
    check((32, 50257), change=lambda s, t: (s + top, t + top), beta=beta)


def test_a_top_k_teacher():
    check((48, 5001), change=lambda s, t: (s, np.where(t > 8, t, -np.inf)))


@pytest.fixture
def loss(implementation):
    return functools.partial(jax_ops.distillation_loss, implementation=implementation)


def test_bfloat16_is_widened_first(loss):
    assert_close(
        loss(jnp.array([0, 0.0625], jnp.bfloat16), jnp.zeros(2, jnp.bfloat16)),
        4.882e-4,
        tolerance=5e-4,
    )


def test_reverse_kl_does_not_underflow(loss):
    value, gradient = jax.value_and_grad(loss)(
        jnp.array([0.0, -6.0]), jnp.zeros(2), temperature=0.05, beta=1
    )
    assert_close(value, 0.0025 * 0.693147)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("classes", [5, 5001])
@pytest.mark.parametrize(
    "ignore",
    [{"weights": [1, 1, 0]}, {"weights": [True, True, False]}, {"labels": [0, 0, -100]}],
    ids=str,
)
def test_padding_is_not_read(loss, ignore, classes):
    student, teacher = (
        jnp.asarray(random(seed, (3, classes))).at[2].set(jnp.nan) for seed in (0, 1)
    )
    value, gradients = jax.value_and_grad(loss, (0, 1))(student, teacher, **ignore)
    assert_close(value, loss(student[:2], teacher[:2]))
    assert all(np.isfinite(x).all() and (x[2] == 0).all() for x in gradients)
    value, gradient = jax.value_and_grad(loss)(student, teacher, weights=jnp.zeros(3))
    assert value == 0
    assert (gradient == 0).all()


def test_a_traced_label_out_of_range_gives_nan(loss):
    x = jnp.zeros((3, 4))
    run = jax.jit(lambda s, labels: loss(s, x, labels=labels, hard_weight=0.5, reduction="none"))
    rows, pullback = jax.vjp(lambda s: run(s, np.array([3, 4, 2**31 - 1])), x)
    assert_close(rows, [np.log(4) / 2, np.nan, np.nan])
    np.testing.assert_array_equal(np.isnan(pullback(jnp.ones(3))[0]).all(1), [False, True, True])


def test_a_class_that_only_the_student_masks_is_infinite(loss):
    assert loss([0.0, -np.inf], [0.0, 0.0]) == np.inf


def test_loss_scale_comes_before_float16_rounding(loss):
    student, teacher = (
        jnp.zeros((4096, 2), jnp.float16),
        jnp.tile(jnp.array([0, 2**-12], jnp.float16), (4096, 1)),
    )
    gradient = jax.grad(lambda s: 2**15 * loss(s, teacher))(student)
    assert_close(gradient[0], [2**-11, -(2**-11)], tolerance=5e-3)


def test_a_schedule_does_not_recompile(loss):
    traces = []

    @jax.jit
    def scheduled(temperature, hard_weight):
        traces.append(None)
        return loss(
            student, teacher, temperature=temperature, labels=labels, hard_weight=hard_weight
        )

    student, teacher, labels = random(0, (4, 9)), random(1, (4, 9)), np.arange(4)
    for temperature, hard_weight in [(1.0, 0.0), (3.0, 0.5), (0.5, 1.0)]:
        expected = answer(
            student.astype(float),
            teacher.astype(float),
            1,
            temperature=temperature,
            labels=labels,
            hard_weight=hard_weight,
        )
        assert_close(scheduled(temperature, hard_weight), expected[0])
    assert np.isnan(scheduled(-1.0, 0.5))
    assert len(traces) == 1


@pytest.mark.parametrize("beta", BETAS)
def test_gradients_of_the_scalars_and_weights(loss, beta):
    student, teacher = mask_both(random(0, (5, 20), "float64"), random(1, (5, 20), "float64"))
    fixed = {"labels": np.full(5, 19), "beta": beta}
    point = {"temperature": 1.5, "hard_weight": 0.3, "weights": np.arange(1.0, 6)}
    # In float64, because the temperature's gradient is a small difference of two terms.
    with jax.enable_x64():
        gradients = jax.device_get(
            jax.grad(lambda x: 3 * loss(student, teacher, **fixed, **x))(point)
        )
    for name, value in point.items():
        direction = random(2, np.shape(value), "float64")
        with np.errstate(all="ignore"):
            above, below = (
                answer(student, teacher, 1, **fixed, **point | {name: value + h * direction})[0]
                for h in (1e-6, -1e-6)
            )
        assert_close(
            (gradients[name] * direction).sum(), 3 * (above - below) / 2e-6, tolerance=1e-6
        )


def test_no_rows(loss):
    value, gradient = jax.value_and_grad(loss)(jnp.zeros((0, 5)), jnp.zeros((0, 5)))
    assert (value, gradient.shape) == (0, (0, 5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_logits": np.zeros((2, 4))}, ValueError, "teacher_logits must have the shape"),
        ({"student_logits": 1.0}, ValueError, "student_logits"),
        ({"student_logits": np.zeros((2, 0))}, ValueError, "student_logits"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": [1.0, 2.0]}, ValueError, "temperature must be a real scalar"),
        ({"beta": 1.5}, ValueError, "beta"),
        ({"hard_weight": 0.5}, ValueError, "hard_weight needs labels"),
        ({"hard_weight": 2, "labels": [0, 0]}, ValueError, "hard_weight must be from 0 to 1"),
        ({"labels": [0.0, 1.0]}, TypeError, "labels"),
        ({"labels": [0, 1, 2]}, ValueError, "labels"),
        ({"weights": np.ones((2, 3))}, ValueError, "weights"),
        ({"student_soft_cap": -1}, ValueError, "student_soft_cap"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jax_ops.distillation_loss(
            **{"student_logits": np.zeros((2, 3)), "teacher_logits": np.zeros((2, 3))} | change
        )
