"""Runs an operator's kernels every way that this machine can, and applies the accuracy rule."""

import contextlib
import functools
import importlib
import itertools
import os
import re
from unittest import mock

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops._core import extension
from jax_ops.bench._timing import kernel_times

HAS_GPU = jax.default_backend() == "gpu"
IS_HOPPER = (
    HAS_GPU
    and jax.devices()[0].compute_capability == "9.0"
    and importlib.import_module("jax_ops._cuda").has_hopper_kernels
)
CPU = jax.devices("cpu")[0]
FLOAT_TYPES = ["float32", "bfloat16", "float16", "float64"]
TARGETS = re.findall(r"jax_ops_\w+_v\d+", (emulator.ROOT / "cuda/ffi/targets.h").read_text())

_ARE_PORTABLE = [False, True] if HAS_GPU else [True]

_emulator = functools.cache(emulator.Emulator)


def use_emulator():
    extension.register(_emulator().extension, "cpu")


@contextlib.contextmanager
def emulated_hopper():
    """The emulator then takes Hopper's path in place of the portable one."""
    _emulator().set_hopper(True)
    try:
        with mock.patch(f"{__name__}._ARE_PORTABLE", [False]):
            yield
    finally:
        _emulator().set_hopper(False)


def crossed(axes):
    """Parametrizes with every combination on a GPU. The emulator only takes each value in turn.

    A key names one argument, or several with commas between.
    """
    values = [[x if "," in names else (x,) for x in axis] for names, axis in axes.items()]
    in_turn = [[axis[i % len(axis)] for axis in values] for i in range(max(map(len, values)))]
    cases = [sum(case, ()) for case in (itertools.product(*values) if HAS_GPU else in_turn)]
    return pytest.mark.parametrize(", ".join(axes), cases, ids=str)


def random(seed, shape, dtype="float32", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(jnp.dtype(dtype))


def precision_of(*arrays):
    """Turns on float64 if an array needs it."""
    return jax.enable_x64(any(np.asarray(x).dtype == np.float64 for x in arrays))


def assert_same_bits(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@contextlib.contextmanager
def portable_kernels(only):
    """Sets JAX_OPS_PORTABLE, by replacing the value that conftest.py gave it before JAX started.

    Adding a variable can free the C environment while one of XLA's threads reads it, which crashes
    the process. `mock.patch.dict` removes and adds them all.
    """
    before = os.environ["JAX_OPS_PORTABLE"]
    os.environ["JAX_OPS_PORTABLE"] = "1" if only else "0"
    try:
        yield
    finally:
        os.environ["JAX_OPS_PORTABLE"] = before


def kernel_results(function, *arguments):
    """The results on each path through the kernels. Each is run twice, and must not change.

    The emulator's second run takes blocks, warps and lanes in the opposite order.
    """
    results = []
    for portable in _ARE_PORTABLE:
        with portable_kernels(portable):
            # Compiled afresh, or a CUDA graph could replay the other path's launches.
            lowered = jax.jit(lambda *a: function(*a)).lower(*arguments)
            assert "custom_call @jax_ops_" in lowered.as_text()
            compiled = lowered.compile()
            results.append(jax.device_get(compiled(*arguments)))
            with contextlib.ExitStack() as stack:
                if not HAS_GPU:
                    _emulator().set_reversed(True)
                    stack.callback(_emulator().set_reversed, False)
                assert_same_bits(results[-1], compiled(*arguments))
    return results


def results_on(implementation, function, *arguments):
    """`kernel_results`, or for "xla" a list of its one result."""
    if implementation == "cuda":
        return kernel_results(function, *arguments)
    return [jax.device_get(jax.jit(function)(*arguments))]


def lowered_for_a_gpu(traced):
    """With the emulator's plans, if that is all there is."""
    with mock.patch.dict(extension._extensions, cuda=extension.for_any_platform()):
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def kernels_for_a_gpu(function, *operands):
    """Which of "forward" and "backward" are custom calls when training is lowered for a GPU."""
    traced = jax.jit(jax.value_and_grad(lambda x: function(*x).sum())).trace(operands)
    text = lowered_for_a_gpu(traced)
    return set(re.findall(r"custom_call @jax_ops_\w+_(\w+)_v", text))


def kernels_launched(function, *arguments):
    """The names of the GPU kernels in a call, as one string."""
    return " ".join(name for name, _ in next(kernel_times(jax.jit(function), *arguments)))


def with_gradients(function):
    """`(operands, cotangent) -> [*results, *gradients]`, with no gradients for no cotangent."""

    def run(operands, cotangent):
        if cotangent is None:
            return jax.tree.leaves(function(*operands))
        result, pullback = jax.vjp(function, *operands)
        cotangent = jax.tree.map(lambda r, c: c.astype(r.dtype), result, cotangent)
        return jax.tree.leaves((result, pullback(cotangent)))

    return run


def errors(actual, expected):
    """The largest and the RMS error over the finite answers."""
    finite = np.isfinite(expected)
    return _sizes(np.asarray(actual).astype(expected.dtype)[finite] - expected[finite])


def _sizes(values):
    return (
        np.array([np.abs(values).max(), np.sqrt(np.mean(values**2))])
        if values.size
        else np.zeros(2)
    )


def assert_accurate(
    operator, oracle, operands, cotangent, *, tf32=False, conditioning=1, device=CPU
):
    """Checks `operator(*operands, implementation=...)` and its gradients by the accuracy rule.

    `oracle(*operands, cotangent)` gives the results and then the gradients, in NumPy and with more
    digits than the operands. NaN and infinities must be where it has them. The kernels' largest
    and RMS errors must be at most twice the reference's, plus one rounding step. The reference
    itself must be within 32 steps, times the `conditioning` of a problem that cancels.

    With `tf32` the reference runs in float16, which has TF32's digits; XLA on a CPU has no TF32.
    It runs on `device`.
    """
    wide = np.longdouble if any(x.dtype == np.float64 for x in operands) else np.float64
    with np.errstate(all="ignore"):
        expected = oracle(
            *jax.tree.map(lambda x: np.asarray(x).astype(wide), (*operands, cotangent))
        )
    expected = [np.asarray(x, wide) for x in expected]

    with precision_of(*operands):
        reference = jax.jit(
            with_gradients(functools.partial(operator, implementation="xla")),
            compiler_options={"xla_backend_optimization_level": 0} if device == CPU else {},
        )
        yardsticks = exact = reference(*jax.device_put((operands, cotangent), device))
        if tf32:
            yardsticks = reference(
                *jax.device_put(([x.astype(np.float16) for x in operands], cotangent), CPU)
            )
        kernel = with_gradients(functools.partial(operator, implementation="cuda"))
        paths = kernel_results(kernel, operands, cotangent)

    coarsest = max(float(jnp.finfo(x.dtype).eps) for x in operands if x.itemsize > 1)
    for index, (want, plain, yardstick) in enumerate(zip(expected, exact, yardsticks, strict=True)):
        size = _sizes(want[np.isfinite(want)])
        info = jnp.finfo(yardstick.dtype)
        step = np.maximum(size * float(info.eps), float(info.smallest_subnormal))
        _assert_same_specials(plain, want, f"output {index} of the reference")
        loose = 32 * conditioning * np.maximum(size * coarsest, step * (not tf32))
        assert (errors(plain, want) <= loose).all(), f"output {index} of the reference"
        for outputs in paths:
            got = outputs[index]
            assert (got.shape, got.dtype) == (want.shape, plain.dtype)
            _assert_same_specials(got, want, f"output {index}")
            error, allowed = errors(got, want), 2 * errors(yardstick, want) + step
            assert (error <= allowed).all(), (
                f"output {index}: (largest, RMS) error {error} > {allowed}"
            )


def _assert_same_specials(actual, expected, label):
    actual = np.asarray(actual).astype(np.float64)
    specials = [np.where(np.isfinite(x), 0, x).astype(np.float64) for x in (actual, expected)]
    np.testing.assert_array_equal(*specials, err_msg=f"NaN and infinities in {label}")


def assert_close(actual, expected, tolerance=2e-6):
    """For known answers. NaN passes only where NaN is expected."""
    actual = np.asarray(actual).astype(np.float64)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, np.asarray(expected, np.float64), rtol=tolerance, atol=0)
