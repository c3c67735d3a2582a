"""The kernels of the losses from logits."""

import functools
from collections.abc import Callable, Container
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops._core.buffers import Buffer
from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._core.sharding import vary_together
from jax_ops._losses import reference, shares
from jax_ops._losses.arguments import SCALARS, Factors, Operands, Options
from jax_ops._losses.reference import Aux, Loss, Terms

_Term = Annotated[jax.Array | None, Buffer("", optional=True)]
_PARTIAL_SUMS = 8
_Gradient = Annotated[jax.Array | None, Buffer("v", optional=True)]
_TailGradient = Annotated[jax.Array | None, Buffer("e", optional=True)]


class Seeds(NamedTuple):
    """The cotangents of the loss, where None is 1, and of `Aux`, where it is 0."""

    cotangent: Annotated[jax.Array | None, Buffer("", shared=True)] = None
    logsumexp_grad: Annotated[jax.Array | None, Buffer("")] = None
    entropy_grad: Annotated[jax.Array | None, Buffer("")] = None

    @classmethod
    def of(cls, cotangent: Loss) -> "Seeds":
        if not isinstance(cotangent, tuple):
            return cls(cotangent)
        loss, aux = cotangent
        return cls(
            jnp.zeros_like(jax.tree.leaves(aux)[0], shape=()) if loss is None else loss, *aux[:2]
        )

    @property
    def has_aux(self) -> bool:
        return self.logsumexp_grad is not None or self.entropy_grad is not None

    def weigh(self, result: Loss) -> jax.Array:
        """The scalar whose gradients are wanted."""
        loss, aux = result if isinstance(result, tuple) else (result, ())
        total = (loss if self.cotangent is None else loss * self.cotangent).sum()
        pairs = zip(self[1:], aux, strict=False)
        return sum(((seed * x).sum() for seed, x in pairs if seed is not None), total)


class _Gathered(NamedTuple):
    """What the devices that divide the classes have learnt from each other."""

    all_moments: Annotated[jax.Array | None, Buffer("nw")] = None
    all_mixtures: Annotated[jax.Array | None, Buffer("nw")] = None
    label_logit: Annotated[jax.Array | None, Buffer("")] = None
    listed_logits: Annotated[jax.Array | None, Buffer("k")] = None


class Tails(NamedTuple):
    """The logits that follow those of the operands (`alignment.py`)."""

    student_tail: Annotated[jax.Array | None, Buffer("e")] = None
    teacher_tail: Annotated[jax.Array | None, Buffer("e")] = None


class _Inputs(NamedTuple):
    operands: Operands
    seeds: Seeds
    gathered: _Gathered = _Gathered()
    known_peak: Annotated[jax.Array | None, Buffer("")] = None
    known_mass: Annotated[jax.Array | None, Buffer("")] = None
    tails: Tails = Tails()


class Results(NamedTuple):
    soft: _Term = None
    hard: _Term = None
    logsumexp: _Term = None
    entropy: _Term = None
    prediction: _Term = None
    student_grad: _Gradient = None
    teacher_grad: _Gradient = None
    grad_scale: _Term = None
    """Where present, it multiplies each row of `student_grad`."""
    peak: _Term = None
    mass: _Term = None
    """The softmax's sum, relative to the peak. With both, a gradient takes one pass."""
    partial: Annotated[jax.Array | None, Buffer("w")] = None
    """Of a pass over one device's classes. `run_kernel` keeps the moments of all devices here."""
    student_tail_grad: _TailGradient = None
    teacher_tail_grad: _TailGradient = None

    @property
    def terms(self) -> Terms:
        return Terms(self.soft, self.hard, None if self.entropy is None else Aux._make(self[2:5]))


class FactorGradients(NamedTuple):
    weights_grad: jax.Array | None = None
    temperature_grad: jax.Array | None = None
    hard_weight_grad: jax.Array | None = None
    label_smoothing_grad: jax.Array | None = None
    z_loss_grad: jax.Array | None = None


def _row_reference(options: Options, inputs: _Inputs, _: Extents) -> Results:
    student, teacher, factors = inputs.operands

    def loss(bulks: tuple, tails: Tails) -> tuple[jax.Array, tuple[Terms, jax.Array]]:
        pairs = zip(bulks, tails, strict=True)
        logits = [x if tail is None else jnp.concatenate([x, tail], -1) for x, tail in pairs]
        terms = reference.row_terms(options, Operands(logits[0], logits[1], factors))
        return inputs.seeds.weigh(reference.finish(options, factors, terms)), (terms, logits[0])

    differentiate = jax.grad(loss, (0, 1), has_aux=True)
    (bulks, tails), (terms, student) = differentiate((student, teacher), inputs.tails)
    results = Results(terms.soft, terms.hard, *(terms.aux or ()))
    if factors.hard_weight is None:
        peak, x = reference.below_peak(options, student, factors)
        results = results._replace(peak=peak, mass=jnp.exp(x).sum(-1))
    results = results._replace(
        student_grad=bulks[0],
        teacher_grad=bulks[1],
        student_tail_grad=tails[0],
        teacher_tail_grad=tails[1],
    )
    return vary_together(results) if options.split else results


def _pass_reference(_: Options, inputs: _Inputs, extents: Extents) -> Results:
    """Only kernels read a partial result: `_row_reference` has collectives of its own."""
    return Results(partial=jnp.zeros_like(inputs.operands.student, shape=extents["w"]))


@functools.cache
def _kernel(name: str, spent: str | None) -> Kernel[Options, _Inputs, Results]:
    aliases = {"student_grad": spent} if spent else {}
    return Kernel(f"jax_ops_{name}_v1", Results, _row_reference, aliases=aliases)


@functools.cache
def _pass_kernel(name: str) -> Kernel[Options, _Inputs, Results]:
    return Kernel(f"jax_ops_{name}_v1", Results, _pass_reference)


def _gather(
    name: str,
    options: Options,
    operands: Operands,
    gradients: Container[str],
    moments: jax.Array | None,
) -> _Gathered:
    """Makes the passes before the last, each over this device's classes."""
    student, teacher, factors = operands = jax.lax.stop_gradient(operands)
    words = _PARTIAL_SUMS * sum_type(student).itemsize // 4

    def run_pass(known: _Gathered) -> jax.Array:
        inputs = _Inputs(operands, Seeds(), known)
        partial = _pass_kernel(name)(options, inputs, {"partial": jnp.int32}, w=words).partial
        assert partial is not None
        return options.split.gather(partial[..., None, :], -2)

    moments = run_pass(_Gathered()) if moments is None else moments
    # The first model of a KL divergence needs that pass for a gradient of 32 bits or more.
    role, first = ("student", student) if options.beta == 1 else ("teacher", teacher)
    is_fine = first is not None and role in gradients and first.dtype.itemsize > 2
    has_second_pass = teacher is not None and (0 < options.beta < 1 or is_fine)
    mixtures = run_pass(_Gathered(moments)) if has_second_pass else None
    return _Gathered(moments, mixtures, *shares.single_logits(options.split, student, factors))


def term_types(options: Options, factors: Factors, dtype: DTypeLike) -> dict[str, DTypeLike | None]:
    types = {
        "soft": None if factors.hard_weight is None else dtype,
        "hard": None if factors.labels is None else dtype,
    }
    aux = {"logsumexp": dtype, "entropy": dtype, "prediction": jnp.int32}
    return types | aux if options.return_aux else types


def run_kernel(
    options: Options,
    operands: Operands,
    seeds: Seeds,
    *,
    terms: bool,
    gradients: Container[str],
    logits_are_spent: bool = False,
    keeps_moments: bool = False,
    forward: Results | None = None,
    tails: Tails | None = None,
) -> Results:
    """The rows' terms if `terms`, and the gradients of "student" and "teacher" if they are named.

    If nothing else reads the logits, the student's gradient can take their memory. Against
    labels, a call that `keeps_moments` spares a later one that gets it as `forward` a pass.
    """
    student, teacher, factors = operands
    factors, seeds = jax.tree.map(
        lambda x: jnp.expand_dims(x, range(x.ndim, student.ndim - 1)), (factors, seeds)
    )
    types = term_types(options, factors, sum_type(student)) if terms else {}
    types["student_grad"] = student.dtype if "student" in gradients else None
    if teacher is None:
        name = "cross_entropy" if factors.teacher_ids is None else "top_k_distillation"
        kernel = _kernel(name, "student" if logits_are_spent else None)
    else:
        types["teacher_grad"] = teacher.dtype if "teacher" in gradients else None
        is_free = logits_are_spent and student.dtype == teacher.dtype
        name = "distillation"
        kernel = _kernel(name, "teacher" if is_free else None)
    operands = Operands(student, teacher, factors)
    if tails:
        types |= {f"{x}_tail_grad": types.get(f"{x}_grad") for x in ("student", "teacher")}
        return kernel(options, _Inputs(operands, seeds, tails=tails), types)
    if options.split:
        gathered = _gather(name, options, operands, gradients, forward.partial if forward else None)
        results = kernel(options, _Inputs(operands, seeds, gathered), types)
        return results._replace(partial=gathered.all_moments if keeps_moments else None)
    if keeps_moments and factors.hard_weight is None:
        types["peak"] = types["mass"] = sum_type(student)
    moments = (forward.peak, forward.mass) if forward else ()
    return kernel(options, _Inputs(operands, seeds, _Gathered(), *moments), types)


def factor_gradients(
    options: Options,
    factors: Factors,
    terms: Terms,
    seeds: Seeds,
    wanted: Wanted,
    row_terms: Callable[[Factors], Terms],
) -> FactorGradients:
    """Those of the weights and the hard weight come from the saved terms. The other scalars are
    rarely learned, so their gradients take a pass of their own through `row_terms`.
    """

    def loss(name: str, x: jax.Array) -> jax.Array:
        changed = factors._replace(**{name: x})
        needs_pass = name not in ("weights", "hard_weight")
        return seeds.weigh(
            reference.finish(options, changed, row_terms(changed) if needs_pass else terms)
        )

    return FactorGradients(
        **{
            f"{name}_grad": jax.grad(functools.partial(loss, name))(getattr(factors, name))
            for name in ("weights", *SCALARS)
            if name in wanted
        }
    )
