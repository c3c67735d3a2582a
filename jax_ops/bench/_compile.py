"""Compiles many programs side by side, since that takes far longer than timing them."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

Key = TypeVar("Key", bound=Hashable)
Lower = Callable[[], jax.stages.Lowered]
Program = Future[jax.stages.Compiled]
"""Its `result` raises whatever went wrong in tracing or compiling it."""


def compile_all(
    programs: Mapping[Key, Lower], alone: bool = False, options: dict[str, str] | None = None
) -> dict[Key, Program]:
    """Returns when all are done.

    XLA chooses matrix kernels by timing them, and another compilation can mislead it. So programs
    whose time those decide are compiled `alone`.
    """

    def start(lower: Lower) -> Program:
        try:  # Traced here, because JAX's settings belong to a thread.
            return pool.submit(lower().compile, options)
        except Exception as error:
            failure = Program()
            failure.set_exception(error)
            return failure

    with ThreadPoolExecutor(1 if alone else None) as pool:
        return {key: start(lower) for key, lower in programs.items()}
