"""The losses from hidden states and heads, with only a chunk of logits alive at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted, differentiable
from jax_ops._core.shortcut import on_one_gpu
from jax_ops._core.sums import product
from jax_ops._core.symbolic import is_static
from jax_ops._losses import fused
from jax_ops._losses import linear_reference as reference
from jax_ops._losses import reference as from_logits
from jax_ops._losses.arguments import Factors, LinearOperands, Operands, Options
from jax_ops._losses.kernels import FactorGradients, Seeds, factor_gradients, run_kernel
from jax_ops._losses.models import Model
from jax_ops._losses.reference import Loss, Terms

_FLOAT16_GRADIENT_SIZE = 256
_ALIGNED_CLASSES = 64
_MOST_UNROLLED_CHUNKS = 4
# A copy of a large head costs more than compiling further chunks.
_LEAST_LARGE_HEAD = 2**22
_MOST_UNROLLED_LARGE_CHUNKS = 32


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
    logits: list[jax.Array] | None
    """Of the only chunk, where the backward pass needs them."""


def _pad_classes(options: Options, operands: LinearOperands) -> tuple[Options, LinearOperands]:
    """Matrix products take several times as long on rows that are not whole 16-byte pieces."""
    classes, factors = operands.student_head.shape[1], operands.factors
    if not is_static(classes) or classes % 8 == 0:
        return options, operands
    padding = -classes % _ALIGNED_CLASSES

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])

    # An index past the classes must keep its meaning: bad, or another device's.
    labels, ids = jax.tree.map(
        lambda x: jnp.where(x < classes, x, jnp.maximum(x, x.clip(max=classes + 1) + padding)),
        (factors.labels, factors.teacher_ids),
    )
    models = [Model(x.hidden, *jax.tree.map(pad, x[1:])) for x in operands.models]
    operands = operands._replace(factors=factors._replace(labels=labels, teacher_ids=ids))
    return options._replace(padding=padding), operands.with_models(models)


def _logits(options: Options, chunk: LinearOperands) -> list[jax.Array]:
    logits = map(reference.logits_of, chunk.models)
    return [x.at[:, -options.padding :].set(-jnp.inf) if options.padding else x for x in logits]


def _scan(
    step: Callable[..., tuple[_Gradients, Terms]], totals: _Gradients, operands: LinearOperands
) -> tuple[_Gradients, Terms]:
    """`lax.scan` over the chunks' indices.

    A few chunks are unrolled. XLA then neither stores the zeros that the totals start from, nor
    transposes a tied embedding to carry it into a loop. The barrier also keeps the kernel writing a
    gradient that is asked for and then never read.
    """
    count, head_size = operands.factors.weights.shape[1], operands.student_head.size
    is_large = is_static(head_size) and head_size >= _LEAST_LARGE_HEAD
    most = _MOST_UNROLLED_LARGE_CHUNKS if is_large else _MOST_UNROLLED_CHUNKS
    if not is_static(count) or count > most:
        return jax.lax.scan(step, totals, jnp.arange(count))
    terms: list[Terms] = []
    for index in range(count):
        if terms:  # No chunk may start before the last has freed its logits.
            index, totals, terms = jax.lax.optimization_barrier((index, totals, terms))
        totals, chunk_terms = step(totals, index, needs_loop=bool(terms))
        terms.append(chunk_terms)
    return totals, jax.tree.map(lambda *chunks: jnp.stack(chunks), *terms)


def _in_a_loop(update: Callable[[jax.Array], jax.Array], total: jax.Array) -> jax.Array:
    """`update(total)`. XLA adds to a total inside a product only if that is a loop's parameter."""
    with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
        return jax.lax.scan(lambda x, _: (update(x), None), total, length=1)[0]


def _add_chunk(
    totals: tuple[jax.Array | None, ...],
    model: Model,
    logits_grad: jax.Array | None,
    index: jax.Array,
    needs_loop: bool,
    row_scale: jax.Array | None = None,
) -> tuple[jax.Array | None, ...]:
    """Adds to the gradients of one model. Any `row_scale` multiplies `logits_grad`."""
    if logits_grad is None:
        return totals
    hidden_total, head_total, bias_total = totals
    logits_grad, dtype = logits_grad.astype(model.head.dtype), sum_type(model.head)
    multiply = functools.partial(jnp.einsum, preferred_element_type=dtype)

    def scaled(x: jax.Array) -> jax.Array:
        return x if row_scale is None else x * row_scale[:, None]

    if hidden_total is not None:
        rows = scaled(multiply("rv,dv->rd", logits_grad, model.head))
        hidden_total = jax.lax.dynamic_update_index_in_dim(hidden_total, rows, index, 1)

    def add_head(total: jax.Array) -> jax.Array:
        form = multiply if total.dtype == dtype else product
        return total + form("rd,rv->dv", hidden, logits_grad)

    if head_total is not None:
        hidden = scaled(model.hidden).astype(model.hidden.dtype)
        head_total = _in_a_loop(add_head, head_total) if needs_loop else add_head(head_total)
    if bias_total is not None:
        bias_total += scaled(logits_grad).sum(0, dtype)
    return hidden_total, head_total, bias_total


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
    logits: list[jax.Array] | None,
    is_fused: bool = False,
) -> tuple[Terms, _Gradients]:
    """The rows' terms, and the wanted gradients."""
    if _is_smaller_whole(options, operands, wanted):
        return _run_joined(options, operands, seeds, wanted, is_fused)
    classes = operands.student_head.shape[1]
    options, operands = _pad_classes(options, operands)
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
            results = run_kernel(
                options,
                Operands.of(logits or _logits(options, chunk), chunk.factors),
                own_seeds,
                terms=True,
                gradients=models,
                logits_are_spent=True,
            )
        totals = _Gradients(
            *_add_chunk(
                totals[:3],
                chunk.models[0],
                results.student_grad,
                index,
                needs_loop,
                results.grad_scale,
            ),
            *_add_chunk(totals[3:], chunk.models[-1], results.teacher_grad, index, needs_loop),
        )
        return totals, results.terms

    arrays = {name: getattr(operands, name) for name in wanted if name in operands._fields}
    zeros = _Gradients(
        **{
            f"{name}_grad": jnp.zeros_like(x, _total_type(name, operands))
            for name, x in arrays.items()
        }
    )
    totals, terms = _scan(step, zeros, operands)
    by_class = {name: x for name, x in totals._asdict().items() if "hidden" not in name}
    totals = totals._replace(**jax.tree.map(lambda x: x[..., :classes], by_class))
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
    logits: list[jax.Array] | None,
) -> tuple[Terms, _Gradients]:
    """`_run_chunks`, or the same with the logits' product in a kernel."""
    has_gradient = any(name.startswith("student") for name in wanted)
    is_fused = not logits and fused.is_faster(options, operands)
    if is_fused and has_gradient:
        is_fused = fused.has_faster_gradient(*_pad_classes(options, operands), seeds)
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
        padded_options, padded = _pad_classes(options, operands)
        logits = _logits(padded_options, reference.take_chunk(padded, 0))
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
