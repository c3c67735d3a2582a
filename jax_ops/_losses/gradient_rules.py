"""The gradient rules of the losses from logits.

A scalar's gradients are the same for any cotangent but for a factor, so the forward can write them
early, while the logits are on chip. A cotangent other than 1 then costs a pass that scales them.
With one model's logits that is more than writing them late, in the backward pass.
"""

import functools

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_ops._core.gradient import Wanted, can_scale_later, differentiable, scale_gradients
from jax_ops._losses import reference, shares
from jax_ops._losses.arguments import Factors, Operands, Options
from jax_ops._losses.kernels import FactorGradients, Results, Seeds, factor_gradients, run_kernel
from jax_ops._losses.reference import Loss, Terms

# The loss, and where there is a choice its value again. A cotangent for that asks for the late way,
# and `jit` then drops the early gradient as unused.
_Losses = tuple[Loss, jax.Array | None]


def compute(options: Options, operands: Operands) -> Loss:
    loss, again = _compute(options, operands)
    return loss if again is None else _with_value(loss, _choose(_value_of(loss), again))


def _value_of(loss: Loss) -> jax.Array:
    return loss[0] if isinstance(loss, tuple) else loss


def _with_value(loss: Loss, value: jax.Array) -> Loss:
    return (value, loss[1]) if isinstance(loss, tuple) else value


@jax.custom_vjp
def _choose(early: jax.Array, late: jax.Array) -> jax.Array:
    """Stands outside the `jit`, which would hide that a cotangent is the constant 1."""
    return early


def _choose_forward(early: CustomVJPPrimal, late: CustomVJPPrimal) -> tuple[jax.Array, None]:
    return early.value, None


def _choose_backward(_: None, cotangent: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    known = cotangent.full_lower() if isinstance(cotangent, jax.core.Tracer) else cotangent
    is_one = not isinstance(known, jax.Array) and float(known) == 1  # Never waits for a device.
    return (cotangent, None) if is_one else (None, cotangent)


_choose.defvjp(_choose_forward, _choose_backward, symbolic_zeros=True)


def _forward(
    options: Options, operands: Operands, wanted: Wanted
) -> tuple[_Losses, tuple[Operands, Results]]:
    is_scalar = options.reduction != "none"
    is_early = is_scalar and can_scale_later(wanted)
    has_choice = is_scalar and operands.teacher is None and not options.split
    results = run_kernel(
        options,
        operands,
        Seeds(),
        terms=True,
        gradients=wanted if is_early else (),
        keeps_moments="student" in wanted and (has_choice or not is_early),
    )
    loss = reference.finish(options, operands.factors, results.terms)
    return (loss, _value_of(loss) if has_choice else None), (operands, results)


def _backward(
    options: Options, saved: tuple[Operands, Results], cotangents: _Losses, wanted: Wanted
) -> tuple[Results, FactorGradients]:
    (operands, forward), (cotangent, late) = saved, cotangents
    seeds = Seeds.of(cotangent if late is None else _with_value(cotangent, late))

    def row_terms(factors: Factors) -> Terms:
        return reference.row_terms(options, operands._replace(factors=factors))

    others = factor_gradients(options, operands.factors, forward.terms, seeds, wanted, row_terms)
    if "student" not in wanted and "teacher" not in wanted:
        return Results(), others
    early = Results(student_grad=forward.student_grad, teacher_grad=forward.teacher_grad)
    if jax.tree.leaves(early) and late is None and not seeds.has_aux:
        assert seeds.cotangent is not None
        return scale_gradients(early, seeds.cotangent), others
    results = run_kernel(options, operands, seeds, terms=False, gradients=wanted, forward=forward)
    return results, others


_loss = differentiable(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _compute(options: Options, operands: Operands) -> _Losses:
    factors = reference.settle(options, operands.factors, operands.student.shape)
    factors = shares.localise(options.split, factors, operands.student.shape[-1])
    return _loss(options, operands._replace(factors=factors))
