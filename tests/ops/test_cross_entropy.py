import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import FLOAT_TYPES, HAS_GPU, assert_accurate, assert_close, random, results_on
from test_distillation import SHAPES, log_softmax

import jax_ops


def answer(
    logits,
    cotangents,
    *,
    labels,
    weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
    temperature=1.0,
    logits_soft_cap=None,
    reduction="mean",
):
    """The loss, and for three cotangents the log-sum-exp and the entropy; then the gradient."""
    weights = ((labels >= 0) * (1 if weights is None else weights)).astype(logits.dtype)
    is_read = weights != 0
    weights = weights / weights.sum() if reduction == "mean" else weights
    x, slope, cap = np.where(is_read[..., None], logits, 0), 1, logits_soft_cap
    if cap:
        x, slope = np.where(np.isinf(x), x, cap * np.tanh(x / cap)), np.cosh(x / cap) ** -2
    x, e = x / temperature, logits.dtype.type(label_smoothing)
    log_q = log_softmax(x)
    q, lse = np.exp(log_q), x.max(-1) - log_q.max(-1)
    target = (1 - e) * (np.arange(x.shape[-1]) == labels[..., None]) + e / x.shape[-1]
    rows = weights * (z_loss * lse**2 - np.where(target == 0, 0, target * log_q).sum(-1))
    surprise = np.where(q == 0, 0, -q * log_q)
    entropy = surprise.sum(-1)
    slopes = [
        weights[..., None] * (q * (1 + 2 * z_loss * lse[..., None]) - target),
        q,
        surprise - q * entropy[..., None],
    ]
    gradient = sum(c[..., None] * s for c, s in zip(cotangents, slopes, strict=False))
    results = [rows if reduction == "none" else rows.sum(), lse * is_read, entropy * is_read]
    return *results[: len(cotangents)], gradient * is_read[..., None] * slope / temperature


def differentiable_results(result):
    return [result[0], *result[1][:2]] if isinstance(result, tuple) else [result]


def check(shape, dtype="float32", *, change=lambda x: x, aux=False, cotangent=None, **options):
    logits = change(random(0, shape, "float64", 3.0)).astype(jnp.dtype(dtype))
    labels = np.random.default_rng(1).integers(0, shape[-1], shape[:-1])
    options = {"labels": labels, "reduction": "none"} | options
    cotangents = [random(2 + i, shape[:-1]) for i in range(3 if aux else 1)]
    if cotangent is not None:
        cotangents[0] = np.float32(cotangent)

    def operator(x, **rest):
        return differentiable_results(jax_ops.cross_entropy(x, **options, return_aux=aux, **rest))

    assert_accurate(operator, functools.partial(answer, **options), [logits], cotangents)


def every_option(rows, classes):
    rng = np.random.default_rng(3)
    return {
        "labels": np.where(rng.random(rows) < 0.2, -100, rng.integers(0, classes, rows)),
        "weights": (rng.integers(0, 4, rows) / 2).astype(np.float32),
        "label_smoothing": 0.125,
        "z_loss": 2**-7,
        "temperature": 0.75,
        "logits_soft_cap": 8.0,
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_options(shape, dtype):
    check(SHAPES[shape], dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*[("medium", dtype) for dtype in FLOAT_TYPES], *[(x, "float32") for x in ("short", "split")]]
    + [("long", dtype) for dtype in (FLOAT_TYPES if HAS_GPU else ["bfloat16"])],
)
def test_every_option_together(shape, dtype):
    *rows, classes = shape = SHAPES[shape]
    check(shape, dtype, aux=True, **every_option(rows, classes))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_gradient_from_the_forwards_moments(dtype, on_a_gpu):
    options = every_option(7, 20011) | {"reduction": "none"}
    gradient = jax.grad(lambda x: jax_ops.cross_entropy(x, **options).sum())
    assert "known_moments" in jax_ops.explain(gradient, jnp.zeros((7, 20011), "bfloat16"))
    check((7, 20011), dtype, change=lambda x: x + 3, **options)


@pytest.mark.parametrize("shape", [(20, 1), (20, 2), (50, 64), (20, 515), (8, 262144)], ids=str)
def test_any_vocabulary(shape):
    check(shape, label_smoothing=0.25, aux=True)


@pytest.mark.parametrize(
    ("reduction", "dtype", "cotangent", "aux"),
    [
        ("mean", "bfloat16", 1.0, False),
        ("sum", "bfloat16", -0.3, False),
        ("sum", "float16", 3.0, False),
        ("mean", "float32", 0.7, True),
    ],
)
def test_reductions(reduction, dtype, cotangent, aux):
    options = every_option(30, 700) | {"reduction": reduction}
    check((30, 700), dtype, cotangent=cotangent, aux=aux, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gradient_that_the_forward_writes(shape):
    """Only the constant cotangent of `value_and_grad` takes that way."""
    *rows, classes = SHAPES[shape]
    options = every_option(rows, classes) | {"reduction": "sum"}
    assert_accurate(
        jax.value_and_grad(functools.partial(jax_ops.cross_entropy, **options)),
        lambda x, _: answer(x, [np.ones(())], **options),
        [random(0, SHAPES[shape], "bfloat16", 3.0)],
        None,
    )


HARD = {
    "offset": lambda x: x + 1e4,
    "spread": lambda x: x * 30,
    "rising": np.sort,
    "masked": lambda x: np.where(np.arange(x.shape[-1]) % 300 < 290, -np.inf, x),
    "lowest": lambda x: np.where(np.arange(x.shape[-1]) % 3 == 0, np.finfo("float32").min, x),
}


@pytest.mark.parametrize("classes", [299, 3001])
@pytest.mark.parametrize("change", HARD)
def test_hard_logits(change, classes):
    smoothing = 0 if change in ("masked", "lowest") else 0.25
    labels = np.full(40, 295)
    check((40, classes), change=HARD[change], labels=labels, label_smoothing=smoothing, aux=True)


def test_masked_classes_stay_masked_under_a_cap():
    check((40, 299), change=HARD["masked"], labels=np.full(40, 295), logits_soft_cap=4.0, aux=True)


@pytest.mark.parametrize(
    ("cap", "temperature"), [(None, 1.0), (30.0, 1.0), (7.0, 2.0), (2**-11, 2**-12), (2**11, 256.0)]
)
def test_each_entry_of_a_float16_gradient_is_right_but_for_its_rounding(cap, temperature):
    """Logits lie on both sides of where the cap's polynomials end."""
    logits = (random(0, (6, 2056), scale=2.5) * temperature).astype("float16")
    options = {"labels": np.arange(6) * 401, "logits_soft_cap": cap, "temperature": temperature}
    options |= {"weights": np.full(6, 2**14 * min(temperature, 1)), "reduction": "sum"}
    gradient = jax.grad(lambda x: jax_ops.cross_entropy(x, **options, implementation="cuda"))
    expected = answer(logits.astype(float), [np.ones(())], **options)[-1]
    for got in results_on("cuda", gradient, logits):
        np.testing.assert_allclose(got.astype(float), expected, 2**-11 + 2e-4, 2**-24)


@pytest.mark.parametrize("cap", [1e-20, 1e-3, 1e3, 1e18])
def test_a_cap_of_any_size(cap):
    check((9, 700), change=lambda x: x * cap / 4, logits_soft_cap=cap, temperature=cap / 4)


@pytest.fixture
def loss(implementation):
    return functools.partial(jax_ops.cross_entropy, implementation=implementation)


def test_it_is_optaxs(loss):
    logits, labels = random(0, (3, 5, 11)), np.arange(15).reshape(3, 5) % 11
    smoothed = optax.smooth_labels(jax.nn.one_hot(labels, 11), 0.1)
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    assert_close(loss(logits, labels.tolist(), reduction="none"), plain)
    assert_close(
        loss(logits, labels, label_smoothing=0.1),
        optax.softmax_cross_entropy(logits, smoothed).mean(),
    )


@pytest.mark.parametrize("shape", ["short", "medium", "long" if HAS_GPU else "split"])
def test_the_prediction_is_the_first_largest_class(implementation, shape):
    """Coarse logits have many ties, and the cap would make more."""
    logits = np.round(random(0, SHAPES[shape], "bfloat16", 1.5))
    logits[0], logits[1, ..., :-1] = -np.inf, np.nan
    labels = np.zeros(logits.shape[:-1], int)
    labels[2] = -1

    def predict(x):
        options = {"logits_soft_cap": 0.1, "return_aux": True, "implementation": implementation}
        loss = functools.partial(jax_ops.cross_entropy, labels=labels, **options)
        gradient, aux = jax.grad(loss, has_aux=True)(x)
        return gradient, aux.prediction

    expected = np.nan_to_num(np.float32(logits), nan=-np.inf).argmax(-1) * (labels == 0)
    for _, got in results_on(implementation, predict, logits):
        np.testing.assert_array_equal(got, expected.astype(np.int32), strict=True)


def test_a_masked_class_is_infinite_only_where_it_has_a_share(loss):
    rows = jax.jit(lambda e: loss([[0, -np.inf]] * 2, [0, 1], label_smoothing=e, reduction="none"))
    assert_close(rows(0.0), [0, np.inf])
    assert_close(rows(0.5), [np.inf, np.inf])


def test_every_label_ignored(loss):
    step = jax.value_and_grad(functools.partial(loss, return_aux=True), has_aux=True)
    for x in jax.tree.leaves(step(np.full((3, 9), np.nan, np.float32), [-1, -100, -1])):
        assert not np.any(x)


@pytest.mark.parametrize("classes", [9, 3001])
def test_rows_of_weight_zero_are_not_read(classes):
    def spoil(x):
        return np.where(np.arange(20)[:, None] % 2, x, np.nan)

    check((20, classes), change=spoil, weights=np.arange(20) % 2 == 1, z_loss=0.5, aux=True)


def test_a_traced_label_out_of_range_gives_nan(loss):
    rows = functools.partial(loss, reduction="none")
    x, labels = np.zeros((2, 4), np.float32), np.int32([4, 1])
    assert_close(jax.jit(rows)(x, labels), [np.nan, np.log(4)])
    gradient = jax.jit(jax.grad(loss))(x, labels)
    assert_close(gradient, [[np.nan] * 4, [1 / 8, -3 / 8, 1 / 8, 1 / 8]])


@pytest.mark.parametrize("name", ["label_smoothing", "z_loss", "temperature"])
def test_a_traced_option_out_of_range_gives_nan(loss, name):
    assert np.isnan(jax.jit(lambda x: loss([[0, 1]], [0], **{name: x}))(-0.5))


def test_loss_scale_comes_before_float16_rounding(loss):
    logits, labels = jnp.zeros((1024, 1024), jnp.float16), np.zeros(1024, int)
    gradient = jax.grad(lambda x: 2**15 * loss(x, labels, temperature=1024))(logits)
    assert_close(gradient[0, :2], np.array([-1023, 1]) * 2.0**-15)


def test_gradients_of_the_scalars_and_weights(loss):
    logits, labels = random(0, (5, 7)), np.arange(5)
    point = {"temperature": 1.5, "label_smoothing": 0.2, "z_loss": 0.0, "weights": labels + 1.0}
    ones = np.ones(5)

    def ours(options):
        return sum(
            x.sum()
            for x in differentiable_results(loss(logits, labels, **options, return_aux=True))
        )

    def exact(options):
        results = answer(logits.astype(float), [ones] * 3, labels=labels, **options)
        return sum(x.sum() for x in results[:3])

    for name, gradient in jax.grad(ours)(point).items():
        step = 1e-6 * (labels == 2 if name == "weights" else 1)
        ends = [exact(point | {name: point[name] + sign * step}) for sign in (1, -1)]
        assert_close((gradient * step).sum(), (ends[0] - ends[1]) / 2, 1e-4)


def test_only_the_entropy_is_used(loss):
    logits, labels = random(0, (5, 7)), np.arange(5)
    gradient = jax.grad(lambda x: loss(x, labels, return_aux=True)[1].entropy.sum())(logits)
    cotangents = [np.zeros(()), np.zeros(5), np.ones(5)]
    expected = answer(logits.astype(float), cotangents, labels=labels)[-1]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_aux_can_be_saved():
    function = jax.jit(functools.partial(jax_ops.reference.cross_entropy, return_aux=True))
    arguments = np.float32([[0, 2, 1]]), np.int32([0])
    saved = jax.export.export(function)(*arguments).serialize()
    assert jax.export.deserialize(saved).call(*arguments)[1].prediction.tolist() == [1]


def test_one_row_and_none(loss):
    assert_close(loss([0, 0], 1), np.log(2))
    value, aux = loss(np.zeros((0, 3)), [], return_aux=True)
    assert value == 0 and aux.prediction.shape == (0,)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": 1.0}, ValueError, "logits must be"),
        ({"logits": np.zeros((2, 3), int)}, TypeError, "logits must be"),
        ({"labels": None}, TypeError, "labels"),
        ({"labels": [0.5, 1.0]}, TypeError, "labels"),
        ({"labels": [0, 3]}, ValueError, "labels must be below the 3 classes"),
        ({"labels": np.eye(3, dtype=int)[:2]}, ValueError, "labels must have one entry"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"z_loss": -1}, ValueError, "z_loss"),
        ({"z_loss": [0, 1]}, ValueError, "z_loss"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"logits_soft_cap": -1}, ValueError, "logits_soft_cap"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        ({"return_aux": "yes"}, TypeError, "return_aux"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jax_ops.cross_entropy(**{"logits": np.zeros((2, 3)), "labels": [0, 1]} | change)
