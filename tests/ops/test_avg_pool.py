"""One to three axes, dilation and adaptive windows. test_avg_pool3d.py has the regular kernels."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import FLOAT_TYPES, assert_accurate, assert_close, random, results_on
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops

bind = functools.partial
each_layout = pytest.mark.parametrize("channels", [None, 8, 3], ids="channels={}".format)


def dilated_windows(size, kernel, stride, dilation, pads, ceil_mode, count_include_pad):
    """Each window of one axis: the places of the input in it, and how many places it counts."""
    (low, high), found = pads, []
    for start in range(-low, size, stride):
        taps = range(start, start + kernel * dilation, dilation)
        if taps[-1] >= size + high + (stride - 1 if ceil_mode else 0):
            break
        inside = [tap for tap in taps if 0 <= tap < size]
        counted = [tap for tap in taps if tap < size + high] if count_include_pad else inside
        found.append((inside, max(len(counted), 1)))
    return found


def adaptive_windows(n, m):
    windows = [range(o * n // m, math.ceil((o + 1) * n / m)) for o in range(m)]
    return [(list(window), len(window)) for window in windows]


def check(pool, size, axes, channels, dtype="float32", divisor=None, special=None):
    """`channels` are last, or None for none."""
    pooled = tuple(map(len, axes))
    x, cotangent = (
        random(seed, (2, *shape, *[channels] * bool(channels)), dtype)
        for seed, shape in enumerate([size, pooled])
    )
    if special is not None:
        x.flat[x.size // 3] = cotangent.flat[cotangent.size // 2] = special

    def oracle(x, cotangent):
        x, cotangent = np.moveaxis(x, 0, -1), np.moveaxis(cotangent, 0, -1)
        y, gradient = np.empty_like(cotangent), np.zeros_like(x)
        for index, box in zip(np.ndindex(pooled), itertools.product(*axes), strict=True):
            places, counts = zip(*box, strict=True)
            count = divisor or math.prod(counts)
            y[index] = x[np.ix_(*places)].sum(tuple(range(len(size)))) / count
            gradient[np.ix_(*places)] += cotangent[index] / count
        return np.moveaxis(y, -1, 0), np.moveaxis(gradient, -1, 0)

    assert_accurate(bind(pool, channels_last=bool(channels)), oracle, [x], cotangent)


def check_dilated(geometry, channels, ceil_mode=False, count_include_pad=True, **rest):
    size, kernel, stride, dilation, padding = zip(*geometry, strict=True)
    pool = bind(
        jax_ops.avg_pool,
        kernel_size=kernel,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=rest.get("divisor"),
        dilation=dilation,
    )
    axes = [dilated_windows(*axis, ceil_mode, count_include_pad) for axis in geometry]
    check(pool, size, axes, channels, **rest)


def check_adaptive(size, output_size, channels, **rest):
    axes = [adaptive_windows(n, m or n) for n, m in zip(size, output_size, strict=True)]
    check(bind(jax_ops.adaptive_avg_pool, output_size=output_size), size, axes, channels, **rest)


# For each axis: the size, kernel, stride, dilation and pads.
DILATED = {
    "signal": [(301, 5, 2, 1, (2, 2))],
    "image": [(19, 3, 1, 2, (2, 2)), (23, 3, 2, 3, (1, 4))],
    "large-windows": [(9, 4, 2, 2, (0, 0)), (20, 5, 9, 3, (7, 0)), (31, 6, 6, 4, (0, 9))],
    "split-windows": [(200, 100, 1, 2, (0, 0)), (400, 190, 20, 2, (0, 0))],
    "taps-that-all-miss": [(2, 2, 1, 7, (6, 6)), (1, 2, 1, 3, (1, 2))],
}


@each_layout
@pytest.mark.parametrize("regime", DILATED)
def test_dilation(regime, channels):
    check_dilated(DILATED[regime], channels, count_include_pad=channels == 3)


@st.composite
def axis(draw):
    kernel, dilation = draw(st.integers(1, 5)), draw(st.integers(1, 6))
    span = (kernel - 1) * dilation + 1
    pads = (draw(st.integers(0, span - 1)), draw(st.integers(0, span - 1)))
    size = max(1, span - sum(pads)) + draw(st.sampled_from([11, 3, 0]))
    return size, kernel, draw(st.integers(1, 6)), dilation, pads


@settings(max_examples=25)
@given(
    st.lists(axis(), min_size=1, max_size=3),
    st.sampled_from([None, 4]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, None, 7]),
)
def test_any_dilated_geometry(geometry, channels, ceil_mode, count_include_pad, divisor):
    check_dilated(geometry, channels, ceil_mode, count_include_pad, divisor=divisor)


@each_layout
@pytest.mark.parametrize(
    ("size", "output_size"),
    [
        ((10, 15, 17), (3, 2, 3)),
        ((40, 5, 9), (7, None, 4)),
        ((3, 20), (8, 21)),
        ((2,), (301,)),
        ((70001,), (2,)),
        ((12, 8), (4, 1)),
    ],
    ids=["large-windows", "one-kept", "upsampled", "far-upsampled", "split-windows", "even"],
)
def test_adaptive(size, output_size, channels):
    check_adaptive(size, output_size, channels)


@pytest.mark.parametrize(
    ("size", "channels", "dtype"),
    [((5, 7, 7), None, "bfloat16"), ((3, 1, 3), None, "float64"), ((3, 9, 211), 3, "float16")],
)
def test_the_gradient_of_global_windows_that_end_inside_a_vector(size, channels, dtype, planned):
    check_adaptive(size, (None, 1, 1), channels, dtype=dtype, special=np.nan)
    assert "sm80/global_gradient" in planned


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2])
def test_many_planes_of_one_channel(dtype):
    """A thread takes several, and the last one fewer."""
    check_adaptive((21, 9, 11), (None, 7, 4), None, dtype=dtype)
    check_adaptive((21, 50, 61), (None, 3, 7), None, dtype=dtype)


@pytest.mark.parametrize(
    "geometry",
    [{"kernel_size": (3, 2), "padding": 1}, {"kernel_size": (2, 3), "dilation": 2, "stride": 4}],
    ids=str,
)
def test_xlas_form_of_the_forward_kernel(geometry):
    pool = bind(jax_ops.avg_pool, random(0, (2, 11, 13)), **geometry, count_include_pad=False)
    np.testing.assert_allclose(pool(), pool(implementation="xla"), atol=2e-7)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
def test_types(dtype):
    check_dilated(DILATED["image"], 8, dtype=dtype)
    check_adaptive((10, 15, 17), (3, 2, 3), 8, dtype=dtype)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_stays_in_its_windows(special):
    check_dilated(DILATED["image"], None, special=special)
    check_adaptive((3, 20), (8, 7), 8, special=special)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        # The example of dilation in ONNX's AveragePool.
        (
            bind(jax_ops.avg_pool, kernel_size=(2, 2), stride=1, dilation=2, ceil_mode=True),
            [[6, 7], [10, 11]],
        ),
        (
            bind(jax_ops.avg_pool, kernel_size=[2], stride=2, padding="SAME", dilation=2),
            [[2, 1.5], [6, 3.5], [10, 5.5], [14, 7.5]],
        ),
        (bind(jax_ops.adaptive_avg_pool, output_size=(1, 3)), [[7.5, 8.5, 9.5]]),
        (bind(jax_ops.adaptive_avg_pool, output_size=(1, 5)), [[7, 7.5, 8.5, 9.5, 10]]),
    ],
)
def test_known_answers(implementation, pool, expected):
    assert_close(pool(np.arange(1.0, 17).reshape(4, 4), implementation=implementation), expected)


@pytest.mark.parametrize(("shape", "output"), [((0, 5), (3,)), ((2, 5), (0,)), ((0, 5), (None, 3))])
def test_empty(implementation, shape, output):
    pool = bind(jax_ops.adaptive_avg_pool, output_size=output, implementation=implementation)
    assert pool(jnp.ones(shape)).shape == (shape[0], output[-1])
    assert_close(jax.grad(lambda x: pool(x).sum())(jnp.ones(shape)), np.zeros(shape))


def test_a_huge_dilation_takes_no_time():
    y = jax_ops.avg_pool([1.0, 2.0], [3], 1, "SAME", count_include_pad=False, dilation=10**12)
    assert_close(y, [1, 2])


@pytest.mark.parametrize(
    "pool",
    [
        bind(jax_ops.avg_pool3d, kernel_size=2, stride=1),
        bind(jax_ops.adaptive_avg_pool, output_size=[3], channels_last=True),
    ],
    ids=["avg_pool3d", "adaptive_avg_pool"],
)
def test_it_is_linear(implementation, pool):
    x, tangent = random(0, (4, 5, 6)), random(1, (4, 5, 6))
    plain, pool = bind(pool, implementation="xla"), bind(pool, implementation=implementation)
    y, pullback = jax.vjp(plain, x)
    transposed = jax.linear_transpose(pool, x)
    for function, expected in [
        (lambda x, t: jax.jvp(pool, (x,), (t,))[1], plain(tangent)),
        (lambda x, t: jax.linearize(pool, x)[1](t), plain(tangent)),
        (lambda x, t: transposed(y)[0], pullback(y)[0]),
        (lambda x, t: jax.linear_transpose(transposed, y)((t,))[0], plain(tangent)),
    ]:
        for got in results_on(implementation, function, x, tangent):
            np.testing.assert_allclose(got, expected, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel_size": 2}, ValueError, "kernel_size must have an entry for each"),
        ({"kernel_size": (1,) * 4}, ValueError, "kernel_size"),
        ({"kernel_size": (2, 2), "channels_last": True}, ValueError, r"x must be \[..., H, W, C"),
        ({"kernel_size": (2,), "stride": (1, 1)}, ValueError, "stride"),
        ({"kernel_size": (2,), "dilation": 0}, ValueError, "dilation"),
        ({"kernel_size": (2,), "dilation": 1.5}, TypeError, "dilation"),
        ({"kernel_size": (2,), "dilation": 4}, ValueError, "dilation .* leaves no window"),
        ({"kernel_size": (2**40,), "dilation": 2**40}, ValueError, "dilation .* at most"),
        ({"kernel_size": (2,), "dilation": 2, "padding": 3}, ValueError, "padding must be smaller"),
        ({"kernel_size": (2,), "channels_last": "yes"}, TypeError, "channels_last"),
        ({"output_size": 2}, ValueError, "output_size must have an entry for each"),
        ({"output_size": (-1,)}, ValueError, "output_size"),
        ({"output_size": (2.0,)}, TypeError, "output_size"),
        ({"output_size": (2**50,)}, ValueError, "output_size .* no memory"),
        ({"output_size": (2,), "x": np.zeros((4, 0))}, ValueError, "output_size .* empty axis"),
    ],
)
def test_bad_input(arguments, error, message):
    pool = jax_ops.avg_pool if "kernel_size" in arguments else jax_ops.adaptive_avg_pool
    with pytest.raises(error, match=message):
        pool(**{"x": np.zeros((4, 4))} | arguments)
