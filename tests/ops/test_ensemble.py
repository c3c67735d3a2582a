import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import FLOAT_TYPES, assert_accurate, assert_close, crossed, kernel_results, random

import jax_ops

RNG = functools.partial(np.random.default_rng, 5)
MANY = 4100  # So many models, even empty ones, take the kernel for many.


def among(empties, function):
    """The same function, by way of a call with that many more models."""

    def call(logits, lengths, *weights, offsets=None, **options):
        arrays = (lengths, offsets, *weights)
        lengths, offsets, *weights = (x if x is None else pad(x) for x in arrays)
        result = function(logits, lengths, *weights, offsets=offsets, **options)
        return result if weights else result[..., :-empties]

    def pad(x):
        module = jnp if isinstance(x, jax.Array) else np
        return module.pad(x, [(0, 0)] * (np.ndim(x) - 1) + [(0, empties)])

    return call if empties else function


ROUTES = {
    "xla": ("xla", 300, 0),
    "tiny": ("cuda", 200, 0),
    "small": ("cuda", 300, 0),
    "few": ("cuda", 20000, 0),
    "many": ("cuda", 20000, MANY),
}


@pytest.fixture(params=ROUTES)
def route(request):
    """A number of logits and the two functions, for the reference and for each kernel."""
    implementation, size, empties = ROUTES[request.param]
    means, reduce = (
        functools.partial(among(empties, function), implementation=implementation)
        for function in (jax_ops.segment_sigmoid_mean, jax_ops.ensemble_reduce)
    )
    return types.SimpleNamespace(size=size, means=means, reduce=reduce)


def check(
    size,
    lengths,
    offsets=None,
    *,
    batch=(),
    dtype="float32",
    weighted=True,
    learned=True,
    cotangent=None,
    traced=False,
    empties=0,
    **options,
):
    lengths = np.asarray(lengths)
    shape = (*batch, lengths.shape[-1])
    counts = np.broadcast_to(np.maximum(lengths, 0), shape)
    starts = np.cumsum(counts, -1) - counts if offsets is None else np.broadcast_to(offsets, shape)
    operands = [random(0, (*batch, size), dtype, 2.0)]
    if weighted:
        operands.append(np.abs(random(1, shape, "float64" if dtype == "float64" else "float32")))
    cotangent = (
        random(2, batch if weighted else shape) if cotangent is None else np.float32(cotangent)
    )

    def oracle(logits, *rest):
        means, logits_grad = np.zeros(shape, logits.dtype), np.zeros_like(logits)
        segments = {
            m: (*m[:-1], slice(starts[m], starts[m] + counts[m]))
            for m in np.ndindex(shape)
            if counts[m]
        }
        for m, segment in segments.items():
            means[m] = (1 / (1 + np.exp(-logits[segment]))).mean()
        results, means_grad = [means, logits_grad], rest[-1]
        if weighted:
            weights = rest[0] * (counts > 0)
            divisor = weights.sum(-1, keepdims=True) if options.get("normalize") else 1
            average = (weights * means / divisor).sum(-1)
            slope = rest[-1][..., None] * (2 if options.get("signed") else 1) / divisor
            weights_grad = (
                slope
                * (means - (average[..., None] if options.get("normalize") else 0))
                * (counts > 0)
            )
            results = [
                2 * average - 1 if options.get("signed") else average,
                logits_grad,
                weights_grad,
            ]
            means_grad = slope * weights
        for m, segment in segments.items():
            logits_grad[segment] += means_grad[m] / counts[m] / (2 + 2 * np.cosh(logits[segment]))
        return results

    def operator(logits, *weights, implementation):
        function = jax_ops.ensemble_reduce if weighted else jax_ops.segment_sigmoid_mean
        placed = jax.lax.optimization_barrier(jnp.asarray(offsets)) if traced else offsets
        return among(empties, function)(
            logits, lengths, *weights, offsets=placed, **options, implementation=implementation
        )

    if learned:
        return assert_accurate(operator, oracle, operands, cotangent)
    logits, weights = operands
    return assert_accurate(
        lambda x, **rest: operator(x, weights, **rest),
        lambda x, cotangent: oracle(x, weights.astype(x.dtype), cotangent)[:2],
        [logits],
        cotangent,
    )


LENGTHS = {
    "tiny": (224, [32] * 7),
    "few-long": (70001, [9000, 0, 4096, 50000, 1, 6000]),
    "many-short": (30000, RNG().integers(-2, 20, 3000)),
    "single-logits": (9000, [1] * 9000),
    "long-among-single": (20000, np.where(np.arange(12000) % 2500 == 7, 1500, 1)),
    "skewed": (60000, (8000 / np.arange(1, 601)).astype(int)),
    "on-tile-edges": (32768, [4096, 8192, 0, 0, 4096, 16384]),
    "mostly-empty": (9000, np.where(np.arange(5000) % 700 == 3, 1000, 0)),
}


@crossed({"is_many": [False, True], "pattern": LENGTHS})
def test_means(pattern, is_many):
    dtype = FLOAT_TYPES[(list(LENGTHS).index(pattern) + is_many) % 4]
    check(*LENGTHS[pattern], dtype=dtype, weighted=False, empties=MANY * is_many)


@pytest.mark.parametrize("cotangent", [1.0, -0.7])
@pytest.mark.parametrize(
    ("pattern", "empties"), [("tiny", 0), ("few-long", 0), ("few-long", MANY), ("many-short", MANY)]
)
def test_weighted_sum(pattern, empties, cotangent):
    check(*LENGTHS[pattern], cotangent=cotangent, empties=empties)


@crossed(
    {"batch": [(), (3,)], "pattern": ["few-long", "many-short", "single-logits", "mostly-empty"]}
)
def test_fixed_weights(pattern, batch):
    """Without the weights' gradient, the kernels sum by tiles and store no means."""
    size, lengths = LENGTHS[pattern]
    check(
        size + 1,
        lengths,
        batch=batch,
        learned=False,
        empties=MANY * (pattern == "few-long") * len(batch),
    )


@pytest.mark.parametrize(
    ("batch", "models", "size", "dtype"),
    [
        (514, 10, 41, "float32"),
        (515, 3, 61, "bfloat16"),
        (8193, 2, 67, "float32"),
        (5, 32, 256, "float16"),
        (5, 1, 7, "float64"),
        (3, 33, 257, "float32"),
        (2, 1024, 16384, "float32"),
        (2, 3, 8192, "float64"),
        (1, 40, 12301, "bfloat16"),
    ],
)
def test_every_size_of_team_in_one_launch(batch, models, size, dtype):
    lengths = RNG().integers(-1, size // models + 1, (batch, models))
    lengths[:, 0] = size // models
    check(size, lengths, batch=(batch,), dtype=dtype, normalize=models > 1)


@pytest.mark.parametrize("excess", [0, 1, 2**30])
def test_a_traced_length_out_of_range_makes_the_sum_nan(route, excess):
    reduce = jax.jit(route.reduce)
    total = reduce(
        jnp.zeros(route.size), jnp.array([2, route.size - 2 + excess, 0]), jnp.array([1, 0, np.nan])
    )
    assert_close(total, np.nan if excess else 0.5)


@pytest.mark.parametrize(
    "options", [{}, {"normalize": True}, {"signed": True, "normalize": True}], ids=str
)
@pytest.mark.parametrize("size", [301, 20001])
def test_batches(size, options):
    check(size, RNG().integers(-3, size // 12, (4, 12)), batch=(3, 4), dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("size", "models", "empties", "weighted"),
    [
        (250, 30, 0, False),
        (9000, 300, 0, True),
        (70001, 9, 0, False),
        (17000, 300, 0, True),
        (5000, 300, MANY, False),
        (5000, 300, MANY, True),
    ],
)
def test_offsets_with_gaps_and_overlaps(size, models, empties, weighted):
    offsets = RNG().integers(0, size * 3 // 4, (8, models))
    check(
        size,
        np.random.default_rng(6).integers(-2, size // 4, (8, models)),
        offsets,
        batch=(8,),
        weighted=weighted,
        empties=empties,
    )


def with_gaps(lengths, longest):
    """The size, and offsets in order. Those of empty models are anything."""
    counts = np.maximum(lengths, 0)
    ends = np.cumsum(counts + RNG().integers(0, longest + 1, len(counts)) * (counts > 0))
    return (
        ends[-1] + longest,
        lengths,
        np.where(counts > 0, ends - counts, RNG().integers(-9, 10**9, len(counts))),
    )


@pytest.mark.parametrize(
    ("pattern", "gap", "options"),
    [
        ("few-long", 9000, {"weighted": False, "dtype": "bfloat16", "batch": (3,)}),
        ("few-long", 5, {"learned": False, "cotangent": 1.0}),
        ("many-short", 3, {"cotangent": -0.7, "traced": True}),
        ("single-logits", 1, {"learned": False, "batch": (3,)}),
        ("long-among-single", 2, {"dtype": "bfloat16", "cotangent": -0.7}),
        ("skewed", 0, {"dtype": "float64", "normalize": True}),
        ("on-tile-edges", 0, {"weighted": False, "dtype": "float16"}),
        ("mostly-empty", 5000, {"cotangent": 1.0}),
    ],
)
def test_offsets_in_order(pattern, gap, options):
    check(*with_gaps(LENGTHS[pattern][1], gap), **options, empties=MANY)


@pytest.mark.parametrize(
    "options", [{"weighted": False}, {"cotangent": 1.0}, {"learned": False}], ids=str
)
@pytest.mark.parametrize("empties", [0, MANY])
def test_traced_offsets_out_of_order(options, empties):
    check(19000, [15000, 0, 3000], [4000, 0, 1001], traced=True, empties=empties, **options)


@pytest.mark.parametrize("offsets", [[0, 5000], [3000, 0]])
def test_the_gradient_alone_for_traced_offsets(offsets):
    def gradient(implementation, x, offsets):
        options = {"offsets": offsets, "implementation": implementation}
        means = among(MANY, jax_ops.segment_sigmoid_mean)
        return jax.grad(lambda x: means(x, [5000, 3500], **options).sum())(x)

    arrays = random(0, (9000,)), np.int32(offsets)
    for got in kernel_results(functools.partial(gradient, "cuda"), *arrays):
        np.testing.assert_allclose(got, gradient("xla", *arrays), rtol=1e-5)


@pytest.mark.parametrize("models", [9000, 4100])
def test_one_segment_out_of_order_is_found(models):
    """Each row but the first has one fault: in a thread's models, or between threads or groups."""
    faults = [1, 16, 512, 4096, 8192, 8999]
    lengths, offsets = np.ones(9000, np.int32), np.tile(np.arange(9000, dtype=np.int32), (7, 1))
    lengths[4097:8192] = 0
    offsets[range(1, 7), faults] -= np.int32([1, 1, 1, 1, 4096, 1])
    check(9000, lengths[:models], offsets[:, :models], batch=(7,), weighted=False, traced=True)


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("many-short", {"dtype": "bfloat16", "learned": False, "batch": (3,)}),
        ("single-logits", {"dtype": "float16", "cotangent": -0.7}),
        ("skewed", {"dtype": "float64", "weighted": False}),
        ("few-long", {"cotangent": 1.0}),
    ],
)
def test_shuffled_offsets(pattern, options):
    size, lengths, offsets = with_gaps(np.asarray(LENGTHS[pattern][1]), 2)
    order = RNG().permutation(len(lengths))
    check(size | 1, lengths[order], offsets[order], **options, empties=MANY)


@pytest.mark.parametrize("options", [{"weighted": False}, {"learned": False}], ids=str)
def test_short_models_with_offsets_are_summed_with_no_plan_of_tiles(options, planned):
    """A warp has no longer model, or a few, or many."""
    lengths = RNG().integers(0, 7, 9000)
    lengths[[70, 71, 1000, 8999]], lengths[2000:2040] = [33, 600, 32, 5000], 20 + 14 * np.arange(40)
    check(*with_gaps(lengths, 1), batch=(2,), dtype="bfloat16", **options)
    assert "sm80/any_order_sums" in planned


def test_long_segments_among_half_a_million_short_ones(planned):
    """Only the regions that they meet get sums of chunks. These lie across the regions' edges."""
    size, region = 2**22 + 5, 2**18
    logits, offsets = random(0, size), RNG().integers(0, size - 1, 2**19 + 9)
    lengths = np.ones_like(offsets)
    lengths[[3, 70_000, 300_000, -1]] = 513, 70_000, 2 * region + 9, 700
    offsets[[3, 70_000, 300_000, -1]] = 0, 3 * region - 300, 7 * region - 1, size - 700
    sums = np.cumsum(np.append(0, 1 / (1 + np.exp(-logits.astype(float)))))
    means = functools.partial(jax_ops.segment_sigmoid_mean, implementation="cuda")
    for got in kernel_results(lambda x, n, at: means(x, n, offsets=at), logits, lengths, offsets):
        assert_close(got, (sums[offsets + lengths] - sums[offsets]) / lengths)
    assert "sm80/find_long" in planned


@pytest.mark.parametrize(("size", "models"), [(9000, 1000), (30000, 3000)])
def test_few_short_segments_that_overlap(size, models):
    """Each warp's logits lie in many models, and each lane's in only some of those."""
    lengths = RNG().integers(0, 40, models)
    check(size, lengths, np.arange(models) * (size - 40) // models, batch=(2,))


def test_many_long_segments_that_overlap():
    """They begin and end at every level of the chunks, and of the tree over the tiles."""
    ends = np.sort(RNG().integers(0, 150_001, (2, 200)), 0)
    ends[:, :3] = [[0, 32768, 2048], [150_000, 131072, 4096]]
    check(150_000, ends[1] - ends[0], ends[0], empties=MANY)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weight", [1e30, -1e-30, np.inf, -np.inf, np.nan])
def test_a_weight_leaves_no_trace_after_its_segment(dtype, weight):
    def gradient(logits, weights):
        reduce = among(MANY, functools.partial(jax_ops.ensemble_reduce, implementation="cuda"))
        return jax.grad(reduce)(logits, [8192, 4096], weights, offsets=np.array([1000, 0]))

    with jax.enable_x64(dtype == "float64"):
        weights = np.array([3, weight], dtype)
        places = np.arange(10000)
        expected = np.where((places >= 1000) & (places < 9192), 3 / 8192, 0)
        expected += np.where(places < 4096, weight / 4096, 0)
        for got in kernel_results(gradient, np.zeros(10000, dtype), weights):
            assert_close(got, expected / 4)


def test_offsets_that_are_known_to_be_in_order_launch_less(on_a_gpu):
    size, lengths, offsets = with_gaps(np.full(MANY, 9), 3)

    def means(x, offsets=offsets):
        return jax_ops.segment_sigmoid_mean(x, lengths, offsets=offsets)

    assert "any_order" not in jax_ops.explain(means, np.zeros(size))
    assert "any_order" in jax_ops.explain(means, np.zeros(size), offsets)


@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [
        ([2, 2**31 - 1, 2**31 - 1], None),
        ([2, 2**31 - 1, 5], [0, 2**31 - 1, -1]),
        ([2, 10**6, 1], [0, 3, 10**6]),
    ],
    ids=["lengths-overflow", "sum-overflows", "past-the-end"],
)
def test_traced_segment_out_of_range_gives_nan(route, lengths, offsets):
    means = jax.jit(route.means)
    arguments = {"lengths": jnp.array(lengths), "offsets": offsets and jnp.array(offsets)}
    got, pullback = jax.vjp(lambda x: means(x, **arguments), jnp.zeros(route.size))
    assert_close(got, [0.5, np.nan, np.nan])
    assert_close(pullback(jnp.ones(3))[0], np.where(np.arange(route.size) < 2, 0.125, 0))


@pytest.mark.parametrize("offsets", [None, [0, 10]])
def test_nan_stays_in_its_segment(route, offsets):
    logits = jnp.zeros(route.size).at[3].set(jnp.nan).at[20:].set(jnp.nan)
    means = functools.partial(
        route.means,
        lengths=[10, 10],
        offsets=offsets,
    )
    got, pullback = jax.vjp(means, logits)
    assert_close(got, [np.nan, 0.5])
    assert_close(pullback(jnp.ones(2))[0][10:], np.where(np.arange(10, route.size) < 20, 0.025, 0))


def test_a_long_sum_does_not_drift(implementation):
    assert (
        jax_ops.segment_sigmoid_mean(jnp.zeros(2**25), [2**25], implementation=implementation)
        == 0.5
    )


def test_gradient_in_the_tails(route):
    logits = jnp.zeros(route.size).at[:2].set(jnp.array([-100.0, 20.0]))
    gradient = jax.grad(route.reduce)(logits, [1, 1], [1.0, 1.0])
    assert 0 <= gradient[0] < 1e-37
    assert_close(gradient[1], 2.0611536e-9, tolerance=1e-5)


@pytest.mark.parametrize(
    ("weights", "options", "expected"),
    [
        ([0.5, 0.5], {}, 0.25),
        ([0.5, 0.5], {"normalize": True}, 0.5),
        ([0.5, 0.5], {"signed": True}, -0.5),
        ([0.0, 0.5], {"normalize": True}, 0),
    ],
)
def test_empty_model(route, weights, options, expected):
    reduce = functools.partial(route.reduce, **options)
    value, gradients = jax.value_and_grad(reduce, (0, 2))(
        jnp.zeros(route.size), [2, 0], jnp.array(weights)
    )
    assert_close(value, expected)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize(("shape", "lengths"), [((0,), [0, 0]), ((5,), []), ((0, 5), [2, 3])])
def test_empty(implementation, shape, lengths):
    def reduce(logits):
        return jax_ops.ensemble_reduce(
            logits, lengths, jnp.ones(len(lengths)), implementation=implementation
        )

    assert_close(reduce(jnp.ones(shape)), np.zeros(shape[:-1]))
    assert_close(jax.grad(lambda x: reduce(x).sum())(jnp.ones(shape)), np.zeros(shape))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [4, 4]}, ValueError, r"lengths must keep .* model 1 covers \[4, 8\)"),
        ({"offsets": [-1, 0]}, ValueError, "offsets and lengths"),
        ({"offsets": [0]}, ValueError, "offsets must have one entry"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must hold integers"),
        ({"lengths": 3}, ValueError, "lengths"),
        ({"weights": [1.0]}, ValueError, "weights must have one entry"),
        ({"logits": 1.0}, ValueError, "logits"),
        ({"logits": np.zeros((2, 6)), "weights": np.ones((3, 2))}, ValueError, "logits .* weights"),
        ({"normalize": None}, TypeError, "normalize"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"logits": np.zeros(6), "lengths": [3, 3], "weights": [1.0, 1.0]} | change
    with pytest.raises(error, match=message):
        jax.jit(lambda: jax_ops.ensemble_reduce(**arguments))()
