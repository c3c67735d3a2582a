"""Says what each jax_ops call in a function will run."""

from collections.abc import Callable, Iterator
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import backend
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jax_ops._core import plan
from jax_ops._core.call import Call
from jax_ops._core.dispatch import ON_XLA, PREFIX
from jax_ops._core.sharding import count_shards
from jax_ops._core.shortcut import Ways


def explain(fun: Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """Which kernels `fun(*args, **kwargs)` would run on this machine. It runs nothing.

    Args:
      fun: Any function that `jax.jit` can trace.
      *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s among them are traced, and the rest
        are passed as they are.
      **kwargs: Likewise.

    Returns:
      A line for each jax_ops call, and for each call's gradient: the operator, its shapes, and
      either its kernels or "xla" and the reason.
    """
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {type(fun).__name__}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {
        i: x for i, x in enumerate(leaves) if _is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def of_arrays(traced: dict[int, jax.Array]) -> list[object]:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return [x for x in jax.tree.leaves(fun(*args, **kwargs)) if isinstance(x, jax.Array)]

    program = jax.jit(of_arrays).trace(arrays).jaxpr.jaxpr
    program = pe.dce_jaxpr(program, [True] * len(program.outvars))[0]
    return "\n".join(_lines(program, []))


def _is_array(x: object) -> bool:
    """But for NumPy's scalars, and its arrays of the other byte order, which JAX does not trace."""
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.isnative)


def _lines(program: Jaxpr, outer_scopes: list[str]) -> Iterator[str]:
    for equation in program.eqns:
        scopes = outer_scopes + [scope.name for scope in equation.source_info.name_stack.stack]
        label = next((scope for scope in scopes if scope.startswith(PREFIX)), None)
        if label is None:
            for inner in jaxprs_in_params(equation.params):
                yield from _lines(inner, scopes)
            continue
        if equation.primitive.name != "jit":
            continue  # Such as a sum of cotangents.
        call, _, why_xla = label.removeprefix(PREFIX).partition(ON_XLA)
        is_gradient = "transpose" in scopes and "rematted_computation" not in scopes
        runs = [f"xla ({why_xla})"] if why_xla else list(dict.fromkeys(_kernels(equation)))
        if runs or is_gradient:
            how = " under vmap" * ("vmap" in scopes) + ", gradient" * is_gradient
            yield f"{call}{how}: {' + '.join(runs) or 'no kernel of its own'}"


def _kernels(equation: JaxprEqn) -> Iterator[str]:
    call = equation.params.get("call")
    if isinstance(call, Call):
        chosen = plan.choose(call, cast(ShapedArray, equation.outvars[0].aval), _platform())
        yield from (
            [f"xla ({chosen.why_xla})"] if chosen.why_xla else (x.kernel for x in chosen.launches)
        )
    programs = list(jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):  # Of `platform_dependent`.
        pairs = zip(programs, platforms, strict=True)
        programs = [next(x for x, names in pairs if not names or _platform() in names)]
    if isinstance(ways := equation.params.get("ways"), Ways):
        mesh = cast(ShapedArray, equation.outvars[0].aval).sharding.mesh
        devices = count_shards(mesh, (*mesh.auto_axes, *mesh.explicit_axes))
        programs = [ways.choose(_platform(), devices).jaxpr]
    for inner in programs:
        for other in inner.eqns:
            yield from _kernels(other)


def _platform() -> str:
    """`jax.default_backend` says "gpu" for ROCm too."""
    default = backend.get_backend()
    return next(name for name, client in backend.backends().items() if client is default)
