"""Sends an operator's parsed arguments to its kernels or to XLA, and labels the call."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax

from jax_ops._core import call as calls
from jax_ops._core.plan import Plan

Options = TypeVar("Options", bound=calls.Options)
Operands = TypeVar("Operands")
Result = TypeVar("Result")

PREFIX = "jax_ops."
ON_XLA = " on xla: "
ASKED_FOR_XLA = 'the implementation is "xla"'


@dataclasses.dataclass(frozen=True)
class Operator(Generic[Options, Operands, Result]):
    """Both functions do their work in one `jit`, which is the equation that `explain` reads."""

    on_kernels: Callable[[Options, Operands], Result]
    on_xla: Callable[[Options, Operands], Result]
    preview: Callable[[Options, Operands], Plan] = lambda *_: Plan()
    """What no transform can change about the plan. XLA then gets the whole definition, and
    differentiates it as it would the user's own code."""

    def __call__(
        self, name: str, shown: Sequence[jax.Array], options: Options, operands: Operands
    ) -> Result:
        """`name` is the public function's, and `shown` are its main arrays."""
        if options.implementation == "xla":
            plan = Plan(why_xla=ASKED_FOR_XLA)
        else:
            plan = self.preview(options, operands)
        if plan.obstacle and options.implementation == "cuda":
            raise ValueError(f'implementation="cuda" cannot run {name}: {plan.obstacle}')
        why_xla = "" if options.implementation == "cuda" else plan.obstacle or plan.why_xla
        with label(name, shown, why_xla):
            return (self.on_xla if why_xla else self.on_kernels)(options, operands)


def label(name: str, shown: Sequence[jax.Array], why_xla: str) -> contextlib.AbstractContextManager:
    """A scope that transforms keep, for `explain` and for profiles."""
    shapes = ", ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in shown)
    return jax.named_scope(f"{PREFIX}{name}({shapes}){ON_XLA + why_xla if why_xla else ''}")
