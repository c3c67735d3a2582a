"""One workload, ready to run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Function = Callable[..., Any]


class Unsupported(Exception):
    """A peer cannot run this workload."""


@dataclasses.dataclass(frozen=True)
class Case:
    operands: Sequence[jax.Array]
    differentiated: int
    """How many leading operands train differentiates. With 0 there is no train."""
    ours: Function
    peers: Mapping[str, Function]
    """The first is plain XLA. Every result is checked against the first that runs."""
    bytes_moved: tuple[float, float]
    """What no implementation can avoid, for the forward and for train."""
    flops: tuple[float, float] = (0, 0)
    arithmetic: str = "float32"
    """Whose rate bounds the FLOPs: a dtype, or "tf32"."""
    torch_peers: Mapping[str, Callable[[], Function]] = dataclasses.field(default_factory=dict)
    """Each makes a function of PyTorch tensors."""
    weak_peers: Sequence[str] = ()
    """Peers that nobody who wants speed would run, so that beating them says little."""
    random_peers: Sequence[str] = ()
    """Peers that draw other random numbers, see other keys or lack an option: not checked."""
    portable: bool = False
    """Whether ours runs as JAX_OPS_PORTABLE=1 has it."""

    @property
    def is_tuned(self) -> bool:
        """Whether XLA's choice of matrix kernels decides the row."""
        return bool(self.flops[0]) and not self.weak_peers


def under_vmap(case: Case, count: int) -> Case:
    """The same work, as `count` calls on equal parts of the operands' first axes.

    The only peer is our own single call.
    """

    def mapped(*operands: jax.Array) -> jax.Array:
        results = jax.vmap(case.ours)(*(x.reshape(count, -1, *x.shape[1:]) for x in operands))
        return results.sum() if results.ndim == 1 else jax.lax.collapse(results, 0, 2)

    peers = {"one call": case.ours}
    return dataclasses.replace(case, ours=mapped, peers=peers, torch_peers={}, weak_peers=[*peers])


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape, "float32") * scale).astype(
        dtype
    )


def size_of(*arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)


def arithmetic_of(dtype: str, precision: str | None = None) -> str:
    return "tf32" if dtype == "float32" and precision is None else dtype
