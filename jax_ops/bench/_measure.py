"""Checks and times every implementation of the operators' workloads."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jax_ops._core import plan
from jax_ops.bench import _timing
from jax_ops.bench._case import Case, Function, normal, size_of
from jax_ops.bench._compile import Program, compile_all
from jax_ops.bench._workloads import Workload

MODES = ("forward", "train")
OURS = "jax_ops"
# Relative to the answer's norm. This catches a wrong function; the tests judge accuracy.
_TOLERANCE = 0.03
# Of a call that moves less than this, much would still be in L2 from the run before.
_MOST_CACHED_BYTES = 128e6
# Workloads are compiled in groups, whose operands must leave the peers their memory.
_MOST_IN_A_GROUP = 8
_MOST_GROUP_BYTES = 2e9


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


def measure(*workloads: Workload) -> Iterator[Row]:
    waiting = list(workloads)
    while waiting:
        yield from _measure_group(waiting)
        gc.collect()  # A failure's traceback holds the operands.


def _measure_group(waiting: list[Workload]) -> Iterator[Row]:
    """Takes some workloads off the list. Nothing is timed until all of them are compiled."""
    group: list[tuple[Workload, Case]] = []
    while waiting and len(group) < _MOST_IN_A_GROUP:
        workload = waiting.pop(0)
        with jax.enable_x64(workload.is_float64):
            group.append((workload, workload.build()))
        if sum(size_of(*case.operands) for _, case in group) > _MOST_GROUP_BYTES:
            break
    jax.block_until_ready([case.operands for _, case in group])

    programs: dict[tuple[str, str, str], Program] = {}
    for alone in (False, True):
        lowerings = {
            (workload.name, mode, name): functools.partial(_lower, workload, case, mode, function)
            for workload, case in group
            if case.is_tuned == alone
            for mode in _modes_of(case)
            for name, function in {**case.peers, OURS: case.ours}.items()
        }
        programs |= compile_all(lowerings, alone)

    for workload, case in group:
        for index, mode in enumerate(_modes_of(case)):
            own = {key[2]: x for key, x in programs.items() if key[:2] == (workload.name, mode)}
            with jax.enable_x64(workload.is_float64):
                floor, target = _floor(case, index), workload.targets[index]
                row = Row(workload.name, mode, floor, target, weak_peers=case.weak_peers)
                _fill(row, case, own)
            yield row


def _modes_of(case: Case) -> Sequence[str]:
    return MODES if case.differentiated else MODES[:1]


def _floor(case: Case, index: int) -> float:
    memory, flops = case.bytes_moved[index] / _timing.bytes_per_microsecond(), case.flops[index]
    return max(memory, flops / _timing.flops_per_microsecond(case.arithmetic)) if flops else memory


def _cotangent_type(case: Case, mode: str) -> jax.ShapeDtypeStruct | None:
    result = jax.eval_shape(case.ours, *case.operands)
    return result if mode == "train" and result.shape else None


def _lower(workload: Workload, case: Case, mode: str, function: Function) -> jax.stages.Lowered:
    def run(cotangent: jax.Array | None, *operands: jax.Array) -> list[jax.Array]:
        if mode == "forward":
            return [function(*operands)]
        rest = operands[case.differentiated :]
        value, pullback = jax.vjp(lambda *x: function(*x, *rest), *operands[: case.differentiated])
        return [value, *pullback(jnp.ones_like(value) if cotangent is None else cotangent)]

    # Not by the variable itself: to add one can free the environment under XLA's threads.
    portable = mock.patch.object(
        plan, "is_portable", return_value=case.portable or plan.is_portable()
    )
    with portable, jax.enable_x64(workload.is_float64):
        return jax.jit(run).lower(_cotangent_type(case, mode), *case.operands)


def _fill(row: Row, case: Case, programs: Mapping[str, Program]) -> None:
    cotangent = jax.tree.map(
        lambda x: normal(99, x.shape, x.dtype), _cotangent_type(case, row.mode)
    )
    arguments = (cotangent, *case.operands)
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
                # The first is checked against itself, so that its NaN cannot fail the others.
                _check(results, *(expected or (name, results)))
                expected = expected or (name, results)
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
            results += self._torch.autograd.grad(
                results[0], self._leaves, self._cotangent, allow_unused=True
            )
        self._torch.cuda.synchronize()
        return results

    trace = lower = __call__
