"""The losses from hidden states and heads, with only a chunk of logits alive at a time."""

import functools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted, differentiable
from jax_ops._core.shortcut import on_one_gpu
from jax_ops._core.symbolic import is_static
from jax_ops._losses import alignment, fused, running_sums
from jax_ops._losses import linear_reference as reference
from jax_ops._losses import reference as from_logits
from jax_ops._losses.arguments import Factors, LinearOperands, Operands, Options
from jax_ops._losses.kernels import (
    FactorGradients,
    Results,
    Seeds,
    Tails,
    factor_gradients,
    run_kernel,
)
from jax_ops._losses.reference import Loss, Terms

_FLOAT16_GRADIENT_SIZE = 256
_MOST_UNROLLED_CHUNKS = 4
# A copy of a large head costs more than compiling further chunks.
_LEAST_LARGE_HEAD = 2**22
_MOST_UNROLLED_LARGE_CHUNKS = 32

# For the bulk and any tail (`alignment.py`), those of each model.
_Logits = list[list[jax.Array]]


class _Gradients(NamedTuple):
    """In the order of `LinearOperands`, after its factors."""

    student_hidden_grad: jax.Array | None = None
    student_head_grad: jax.Array | None = None
    student_bias_grad: jax.Array | None = None
    teacher_hidden_grad: jax.Array | None = None
    teacher_head_grad: jax.Array | None = None
    teacher_bias_grad: jax.Array | None = None


class _Saved(NamedTuple):
    operands: LinearOperands
    terms: Terms
    gradients: _Gradients
    boost: jax.Array
    logits: _Logits | None
    """Of the only chunk, where the backward pass needs them."""


def _has_large_head(operands: LinearOperands) -> bool:
    size = operands.student_head.size
    return is_static(size) and size >= _LEAST_LARGE_HEAD


def _is_unrolled(operands: LinearOperands) -> bool:
    count = operands.factors.weights.shape[1]
    most = _MOST_UNROLLED_LARGE_CHUNKS if _has_large_head(operands) else _MOST_UNROLLED_CHUNKS
    return is_static(count) and count <= most


def _align(options: Options, operands: LinearOperands) -> tuple[Options, LinearOperands]:
    # A tail costs each chunk a few launches, and a loop would copy the head in any case.
    cuts = _has_large_head(operands) and _is_unrolled(operands) and not options.split
    return alignment.align(options, operands, cuts)


def _logits(options: Options, chunk: LinearOperands) -> _Logits:
    pieces = zip(*map(alignment.pieces, chunk.models), strict=True)
    logits = [list(map(reference.logits_of, models)) for models in pieces]
    if options.padding:
        logits[-1] = [x.at[:, -options.padding :].set(-jnp.inf) for x in logits[-1]]
    return logits


def _run_on_logits(
    options: Options, logits: _Logits, factors: Factors, seeds: Seeds, models: Container[str]
) -> Results:
    bulk, *rest = (Operands.of(x, factors) for x in logits)
    tails = Tails(rest[0].student, rest[0].teacher) if rest else None
    return run_kernel(
        options, bulk, seeds, terms=True, gradients=models, logits_are_spent=True, tails=tails
    )


def _scan(
    step: Callable[..., tuple[_Gradients, Terms]], totals: _Gradients, operands: LinearOperands
) -> tuple[_Gradients, Terms]:
    """`lax.scan` over the chunks' indices.

    A few chunks are unrolled. XLA then neither stores the zeros that the totals start from, nor
    transposes a tied embedding to carry it into a loop. The barrier also keeps the kernel writing a
    gradient that is asked for and then never read.
    """
    count = operands.factors.weights.shape[1]
    if not _is_unrolled(operands):
        return jax.lax.scan(step, totals, jnp.arange(count))
    terms: list[Terms] = []
    for index in range(count):
        if terms:  # No chunk may start before the last has freed its logits.
            index, totals, terms = jax.lax.optimization_barrier((index, totals, terms))
        totals, chunk_terms = step(totals, index, needs_loop=bool(terms))
        terms.append(chunk_terms)
    return totals, jax.tree.map(lambda *chunks: jnp.stack(chunks), *terms)


def _zeros(name: str, operands: LinearOperands) -> Any:
    whole = jnp.zeros_like(getattr(operands, name), _total_type(name, operands))
    return whole if "hidden" in name else running_sums.in_pieces(whole)


def _total_type(name: str, operands: LinearOperands) -> np.dtype:
    """A head's gradient from one product needs no wider copy, unless float16 needs the range."""
    x, count = getattr(operands, name), operands.factors.weights.shape[1]
    is_whole = name.endswith("head") and count == 1 and not _has_float16(operands)
    return x.dtype if is_whole else sum_type(x)


def _has_float16(operands: LinearOperands) -> bool:
    return any(x.head.dtype == jnp.float16 for x in operands.models)


def _is_smaller_whole(options: Options, operands: LinearOperands, wanted: Wanted) -> bool:
    """Whether the other chunks' logits take no more memory than the wider copy would."""
    (size, count), head = operands.factors.weights.shape, operands.student_head
    width = head.shape[0]
    if not (options.may_join_chunks and "student_head" in wanted and is_static(size, count, width)):
        return False
    logit_bytes = sum(x.head.dtype.itemsize for x in operands.models)
    is_narrow = head.dtype == jnp.bfloat16 and not _has_float16(operands)
    return is_narrow and 0 < (count - 1) * size * logit_bytes <= 4 * width


def _run_joined(
    options: Options, operands: LinearOperands, seeds: Seeds, wanted: Wanted, is_fused: bool
) -> tuple[Terms, _Gradients]:
    """`_run_chunks` with all rows in one."""

    def join(x: jax.Array) -> jax.Array:
        return x.reshape(-1, 1, *x.shape[2:]) if x.ndim else x

    def divide(x: jax.Array) -> jax.Array:
        return x.reshape(*operands.factors.weights.shape, *x.shape[2:])

    whole = reference.map_rows(join, operands)
    terms, totals = _run_chunks(options, whole, jax.tree.map(join, seeds), wanted, None, is_fused)
    by_row = {name: x for name, x in totals._asdict().items() if "hidden" in name}
    return jax.tree.map(divide, terms), totals._replace(**jax.tree.map(divide, by_row))


def _run_chunks(
    options: Options,
    operands: LinearOperands,
    seeds: Seeds,
    wanted: Wanted,
    logits: _Logits | None,
    is_fused: bool = False,
) -> tuple[Terms, _Gradients]:
    """The rows' terms, and the wanted gradients."""
    if _is_smaller_whole(options, operands, wanted):
        return _run_joined(options, operands, seeds, wanted, is_fused)
    classes = operands.student_head.shape[1]
    options, operands = _align(options, operands)
    models = {name.partition("_")[0] for name in wanted}
    embedding = operands.student_head.T  # Outside any loop, since it may be a copy.

    def step(
        totals: _Gradients, index: jax.Array, needs_loop: bool = False
    ) -> tuple[_Gradients, Terms]:
        chunk = reference.take_chunk(operands, index)
        own_seeds = jax.tree.map(lambda x: x[:, index] if x.ndim else x, seeds)
        if is_fused:
            chunk = chunk._replace(student_head=embedding.T)
            results = fused.run_chunk(options, chunk, own_seeds)
        else:
            own_logits = logits or _logits(options, chunk)
            results = _run_on_logits(options, own_logits, chunk.factors, own_seeds, models)
        student = results.student_grad, results.student_tail_grad
        teacher = results.teacher_grad, results.teacher_tail_grad
        totals = _Gradients(
            *running_sums.add_chunk(
                totals[:3], chunk.models[0], student, index, needs_loop, results.grad_scale
            ),
            *running_sums.add_chunk(totals[3:], chunk.models[-1], teacher, index, needs_loop),
        )
        return totals, results.terms

    zeros = {f"{name}_grad": _zeros(name, operands) for name in wanted if name in operands._fields}
    totals, terms = _scan(step, _Gradients(**zeros), operands)
    totals = _Gradients._make(running_sums.join(classes, x) for x in totals)
    return jax.tree.map(jnp.transpose, terms), totals


def _boost(operands: LinearOperands, seeds: Seeds) -> jax.Array:
    """A factor that keeps the logits' gradient in float16's range, to be divided out in float32."""
    temperature, weights = operands.factors.temperature, operands.factors.weights
    if not _has_float16(operands):
        return jnp.ones_like(temperature)
    sizes = jnp.abs(weights if seeds.cotangent is None else weights * seeds.cotangent)
    sizes = sum((jnp.where(weights == 0, 0, jnp.abs(x)) for x in jax.tree.leaves(seeds[1:])), sizes)
    has_teacher = operands.factors.hard_weight is not None
    size = sizes.max(initial=0) * (jnp.maximum(temperature, 1) if has_teacher else 1 / temperature)
    return jax.lax.stop_gradient(_FLOAT16_GRADIENT_SIZE / jnp.where(size > 0, size, 1))


def _run_fastest(
    options: Options,
    operands: LinearOperands,
    seeds: Seeds,
    wanted: Wanted,
    logits: _Logits | None,
) -> tuple[Terms, _Gradients]:
    """`_run_chunks`, or the same with the logits' product in a kernel."""
    has_gradient = any(name.startswith("student") for name in wanted)
    is_fused = not logits and fused.is_faster(options, operands)
    if is_fused and has_gradient:
        is_fused = fused.has_faster_gradient(*_align(options, operands), seeds)
    if not is_fused:
        return _run_chunks(options, operands, seeds, wanted, logits)

    def shortcut(x: tuple[LinearOperands, Seeds]) -> tuple[Terms, _Gradients]:
        if has_gradient:
            return _run_chunks(options, *x, wanted, None, is_fused=True)
        return fused.row_terms(options, x[0]), _Gradients()

    return on_one_gpu(
        options.implementation,
        shortcut,
        lambda x: _run_chunks(options, *x, wanted, None),
        (operands, seeds),
    )


def _forward(options: Options, operands: LinearOperands, wanted: Wanted) -> tuple[Loss, _Saved]:
    # A scalar's gradients are the same for any cotangent but for a factor, so take them now, while
    # each chunk's logits exist. No product is then computed twice.
    is_scalar, logits = options.reduction != "none", None
    if not is_scalar and operands.factors.weights.shape[1] == 1:
        aligned_options, aligned = _align(options, operands)
        logits = _logits(aligned_options, reference.take_chunk(aligned, 0))
    boost = _boost(operands, Seeds())
    early, kept = wanted if is_scalar else {}, logits if wanted else None
    terms, gradients = _run_fastest(options, operands, Seeds(boost), early, kept)
    loss = from_logits.finish(options, operands.factors, terms)
    return loss, _Saved(operands, terms, gradients, boost, logits)


def _backward(
    options: Options, saved: _Saved, cotangent: Loss, wanted: Wanted
) -> tuple[_Gradients, FactorGradients]:
    (operands, terms, gradients, boost, logits), seeds = saved, Seeds.of(cotangent)
    if options.reduction == "none" or seeds.has_aux:
        boost = _boost(operands, seeds)
        boosted = jax.tree.map(lambda x: x * boost, seeds)
        gradients, factor = _run_fastest(options, operands, boosted, wanted, logits)[1], 1 / boost
    else:
        assert seeds.cotangent is not None
        factor = seeds.cotangent / boost

    def row_terms(factors: Factors) -> Terms:
        return reference.row_terms(options, operands._replace(factors=factors))

    gradients = _Gradients._make(
        None if x is None else (x * factor).astype(wanted[name])
        for name, x in zip(operands._fields[1:], gradients, strict=True)
    )
    return gradients, factor_gradients(options, operands.factors, terms, seeds, wanted, row_terms)


compute = jax.jit(
    functools.partial(reference.in_chunks, differentiable(_forward, _backward)), static_argnums=0
)
