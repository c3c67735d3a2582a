"""Checks and times every implementation of one workload."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jax_ops._core import plan
from jax_ops.bench import _timing
from jax_ops.bench._case import Case, Function, normal
from jax_ops.bench._workloads import Workload

MODES = ("forward", "train")
OURS = "jax_ops"
# Relative to the answer's norm. This catches a wrong function; the tests judge accuracy.
_TOLERANCE = 0.03
# Of a call that moves less than this, much would still be in L2 from the run before.
_MOST_CACHED_BYTES = 128e6


@dataclasses.dataclass
class Row:
    """One mode of one workload. Times are in microseconds."""

    workload: str
    mode: str
    floor: float | None
    target: float | None
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """Of a whole step: its arguments, its results and its temporaries."""
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    share: float | None = None
    """Of a whole step's time, what our operators take."""
    ran_on_xla: bool = False
    """Whether our call launched none of our kernels."""
    weak_peers: Sequence[str] = ()

    @property
    def caveat(self) -> str | None:
        """Why the speed-up says nothing about our kernels, if it does not."""
        if self.ran_on_xla:
            return "ran on XLA"
        return "no serious peer" if self.best_peer in (None, *self.weak_peers) else None

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.times if name != OURS]
        return min(peers, key=self.times.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        if OURS not in self.times or self.best_peer is None:
            return None
        return self.times[self.best_peer] / self.times[OURS]

    @property
    def is_short(self) -> bool:
        if self.speedup is None or self.target is None:
            return False
        # Where a tie is enough, a call of a few microseconds may lose one.
        is_level = self.target < 1 and self.times[OURS] * (1 - self.speedup) <= 1
        return self.speedup < self.target and not is_level


def measure(workload: Workload) -> Iterator[Row]:
    with jax.enable_x64(workload.parameters["dtype"] == "float64"):
        case = workload.build()
        modes = MODES if case.differentiated else MODES[:1]
        programs = _compile_all(case, modes)
        for index, mode in enumerate(modes):
            floor = case.bytes_moved[index] / _timing.bytes_per_microsecond()
            if case.flops[index]:
                floor = max(
                    floor, case.flops[index] / _timing.flops_per_microsecond(case.arithmetic)
                )
            row = Row(
                workload.name, mode, floor, workload.targets[index], weak_peers=case.weak_peers
            )
            _fill(row, case, programs[mode])
            yield row
        del case, programs
        gc.collect()  # A failure's traceback holds the operands.


def _compile_all(case: Case, modes: Sequence[str]) -> dict[str, dict[str, Future[Any]]]:
    """Compiles side by side, and ends before anything is timed."""

    def start(function: Function, mode: str, arguments: tuple[Any, ...]) -> Future[Any]:
        try:  # Traced here, because JAX's settings belong to a thread.
            return pool.submit(jitted(function, case, mode).lower(*arguments).compile)
        except Exception as error:
            failure: Future[Any] = Future()
            failure.set_exception(error)
            return failure

    arguments = {mode: jax.block_until_ready(arguments_of(case, mode)) for mode in modes}
    functions = {**case.peers, OURS: case.ours}
    # XLA chooses matrix kernels by timing them, so where those decide the row it works alone.
    is_tuned = case.flops[0] and not case.weak_peers
    # Not by the variable itself: to add one can free the environment under XLA's threads.
    portable = mock.patch.object(
        plan, "is_portable", return_value=case.portable or plan.is_portable()
    )
    with portable, ThreadPoolExecutor(1 if is_tuned else None) as pool:
        return {
            mode: {name: start(f, mode, arguments[mode]) for name, f in functions.items()}
            for mode in modes
        }


def arguments_of(case: Case, mode: str) -> tuple[Any, ...]:
    """The operands, after a cotangent where train needs one."""
    result = jax.eval_shape(case.ours, *case.operands)
    needs_cotangent = mode == "train" and result.shape
    return (normal(99, result.shape, result.dtype) if needs_cotangent else None, *case.operands)


def jitted(function: Function, case: Case, mode: str) -> Any:
    def run(cotangent: jax.Array | None, *operands: jax.Array) -> list[jax.Array]:
        if mode == "forward":
            return [function(*operands)]
        rest = operands[case.differentiated :]
        value, pullback = jax.vjp(lambda *x: function(*x, *rest), *operands[: case.differentiated])
        return [value, *pullback(jnp.ones_like(value) if cotangent is None else cotangent)]

    return jax.jit(run)


def _fill(row: Row, case: Case, programs: dict[str, Future[Any]]) -> None:
    arguments = arguments_of(case, row.mode)
    candidates: dict[str, Callable[[], Any]] = {name: x.result for name, x in programs.items()}
    for name, make in case.torch_peers.items():
        candidates[name] = functools.partial(_TorchCall, make, case, row.mode, arguments)

    flush = case.bytes_moved[0] < _MOST_CACHED_BYTES
    expected: tuple[str, list[jax.Array]] | None = None
    for name, prepare in candidates.items():
        with noting_failure(row, name):
            call = prepare()
            # Waits, so that a peer that runs out of memory fails here and not in the later checks.
            results = jax.block_until_ready(call(*arguments))
            if name not in case.random_peers:
                expected = expected or (name, results)
                _check(results, *expected)
            del results
            row.times[name] = _timing.microseconds(call, *arguments, flush=flush)
            if isinstance(call, jax.stages.Compiled):
                analysis: Any = call.memory_analysis()
                row.temporary_bytes[name] = analysis.temp_size_in_bytes
            if name == OURS:
                row.ran_on_xla = 'custom_call_target="jax_ops_' not in call.as_text()
    gc.collect()


@contextlib.contextmanager
def noting_failure(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Peers refuse workloads with errors of every type.
        missing = isinstance(error, ModuleNotFoundError)
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        row.skipped[name] = f"not installed ({error})" if missing else reason


@jax.jit
def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())


def _check(results: list[Any], source: str, expected: list[jax.Array]) -> None:
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        got = got if isinstance(got, jax.Array) else jnp.from_dlpack(got.detach().contiguous())
        error = float(_relative_error(got, want))
        if not error <= _TOLERANCE:
            raise ArithmeticError(
                f"output {index} differs from {source}'s by {error:.2g} of its norm"
            )


class _TorchCall:
    """A PyTorch peer on the same memory, shaped like a jitted function for JAX's profiler."""

    def __init__(
        self, make: Callable[[], Function], case: Case, mode: str, arguments: tuple[Any, ...]
    ) -> None:
        import torch

        torch.compiler.reset()
        torch.cuda.empty_cache()
        torch.set_float32_matmul_precision("high")  # TF32, as in JAX.
        self._torch, self._function = torch, make()
        cotangent, *operands = jax.block_until_ready(arguments)
        self._cotangent = None if cotangent is None else torch.from_dlpack(cotangent)
        self._operands = [torch.from_dlpack(x) for x in operands]
        count = case.differentiated if mode == "train" else 0
        self._leaves = [x.requires_grad_() for x in self._operands[:count]]

    def __call__(self, *_: Any) -> list[Any]:
        results = [self._function(*self._operands)]
        if self._leaves:
            results += self._torch.autograd.grad(results[0], self._leaves, self._cotangent)
        self._torch.cuda.synchronize()
        return results

    trace = lower = __call__
