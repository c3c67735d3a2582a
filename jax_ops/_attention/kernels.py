"""The kernels, and the gradient rules over them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jax_ops._attention import ends, ranges, reference
from jax_ops._attention.arguments import Operands, Options, Packed, Result, Separate, ungroup
from jax_ops._core.buffers import Buffer, stand_in
from jax_ops._core.gradient import Wanted, differentiable
from jax_ops._core.plan import Plan
from jax_ops._core.primitive import Extents, Kernel, Types
from jax_ops._core.sharding import shard_as
from jax_ops._core.sums import sum_to

# The fast tanh's error is absolute, and the cap multiplies it. Only the exact kernels have another.
MOST_FAST_CAP = 4096
_BIASES = ("bias", "head_bias")
# The backward gives a row with this log-sum-exp no weights, and so no gradients.
_REPLACED_LSE = np.float32(3e37)


class _ForwardResults(NamedTuple):
    out: Annotated[jax.Array, Buffer("tkgv")]
    lse: Annotated[jax.Array | None, Buffer("ktg", optional=True)] = None
    denominators: Annotated[jax.Array | None, Buffer("ktgd", optional=True)] = None
    large_denominators: Annotated[jax.Array | None, Buffer("ktgd", optional=True)] = None
    """Their bits, and only where `lse` is -0."""


class _BackwardOperands(NamedTuple):
    operands: Operands
    forward: _ForwardResults
    out_grad: Annotated[jax.Array, Buffer("tkgv")]
    lse_grad: Annotated[jax.Array | None, Buffer("ktg")]


class _BackwardResults(NamedTuple):
    delta: Annotated[jax.Array, Buffer("ktg")]
    query_grad: Annotated[jax.Array | None, Buffer("tkgh", optional=True)] = None
    key_grad: Annotated[jax.Array | None, Buffer("skh", optional=True)] = None
    value_grad: Annotated[jax.Array | None, Buffer("skv", optional=True)] = None
    qkv_grad: Annotated[jax.Array | None, Buffer("txkh", optional=True)] = None
    bias_grad: Annotated[jax.Array | None, Buffer("ij", shared=True, optional=True)] = None
    head_bias_grad: Annotated[jax.Array | None, Buffer("kgij", shared=True, optional=True)] = None


class _Gradients(NamedTuple):
    heads: _BackwardResults
    sinks_grad: jax.Array | None = None
    scale_factor_grad: jax.Array | None = None


_Saved = tuple[Operands, _ForwardResults]
_Outputs = tuple[jax.Array, jax.Array | None]


def _forward_reference(options: Options, operands: Operands, _: Extents) -> _ForwardResults:
    out, lse = reference.attend_sequence(options, operands)
    denominators = jnp.stack([lse / math.log(2), jnp.ones_like(lse)], -1)
    return _ForwardResults(out, lse, denominators, denominators.view(jnp.int32))


def _backward_reference(
    options: Options, inputs: _BackwardOperands, _: Extents
) -> _BackwardResults:
    operands, forward, out_grad, lse_grad = inputs
    assert forward.lse is not None
    out_grad = jnp.where(forward.lse.swapaxes(0, 1)[..., None] == _REPLACED_LSE, 0, out_grad)

    def attend(heads: Separate | Packed, biases: dict) -> tuple[jax.Array, jax.Array]:
        return reference.attend_sequence(options, operands._replace(heads=heads, **biases))

    biases = {name: getattr(operands, name) for name in _BIASES}
    biases = jax.tree.map(lambda x: x.astype(jnp.float32), biases)
    (_out, lse), pullback = jax.vjp(attend, operands.heads, biases)
    lse_grad = jnp.zeros_like(lse) if lse_grad is None else lse_grad
    gradients, bias_gradients = pullback((out_grad, lse_grad))
    is_padding = (forward.out == 0).all(-1, keepdims=True) & ~jnp.isfinite(out_grad)
    dots = (forward.out.astype(jnp.float32) * jnp.where(is_padding, 0, out_grad)).sum(-1)
    delta = dots.swapaxes(0, 1) - lse_grad
    named = gradients._asdict() | bias_gradients
    return _BackwardResults(delta, **{f"{name}_grad": x for name, x in named.items()})


_forward_kernel = Kernel(
    "jax_ops_attention_forward_v1", _ForwardResults, _forward_reference, shardable="k"
)
_backward_kernel, _backward_kernel_on_all_heads = (
    Kernel("jax_ops_attention_backward_v1", _BackwardResults, _backward_reference, shardable=axes)
    for axes in ("k", "")
)


def _whole_lse(forward: _ForwardResults) -> jax.Array:
    """Beside denominators, the kernels store a large log-sum-exp as -0."""
    lse, bits = forward.lse, forward.large_denominators
    denominators = forward.denominators if bits is None else bits
    assert lse is not None and denominators is not None
    is_large = (lse == 0) & jnp.signbit(lse)
    shift, total = (
        jnp.where(is_large, denominators[..., i], 0).view(jnp.float32) for i in range(2)
    )
    return lse + jax.lax.stop_gradient(shift * math.log(2) + jnp.log(jnp.where(is_large, total, 1)))


def _forward(options: Options, operands: Operands, wanted: Wanted) -> tuple[_Outputs, _Saved]:
    values = operands.heads[-1]
    has_bias = any(getattr(operands, name) is not None for name in _BIASES)
    types = {
        "out": values.dtype,
        "lse": jnp.float32 if wanted or options.return_residual else None,
        "denominators": jnp.float32 if wanted and has_bias else None,
        "large_denominators": jnp.int32 if wanted and not has_bias else None,
    }
    results = _forward_kernel(options, operands, types, g=1, v=values.shape[-1], d=2)
    if not wanted:
        return (results.out, results.lse), (operands, results)
    saved = _ForwardResults(
        checkpoint_name(results.out, "jax_ops_attention_out"),
        *checkpoint_name(results[1:], "jax_ops_attention_lse"),
    )
    return (saved.out, _whole_lse(saved) if options.return_residual else None), (operands, saved)


def _backward(options: Options, saved: _Saved, cotangents: _Outputs, wanted: Wanted) -> _Gradients:
    if "scale_factor" in wanted:
        return _backward_with_scale(options, saved, cotangents, wanted)
    (operands, forward), (out_grad, lse_grad) = saved, cotangents
    out_grad = jnp.zeros_like(forward.out) if out_grad is None else out_grad
    if lse_grad is not None:
        lse_grad = jnp.where(forward.lse == -jnp.inf, 0, lse_grad)
    types: dict[str, np.dtype | None] = {"delta": np.dtype(np.float32)}
    types |= {f"{name}_grad": wanted.get(name) for name in operands.heads._fields}
    inputs = _BackwardOperands(operands, forward, out_grad, lse_grad)
    name = next((name for name in _BIASES if name in wanted), None)
    if name is None:
        results = _backward_kernel(options, inputs, types)
    else:
        results = _with_bias_gradient(options, inputs, types, name)
    if "sinks" not in wanted:
        return _Gradients(results)
    return _Gradients(results, -(_sink_shares(operands, forward) * results.delta).sum(-2))


def _sink_shares(operands: Operands, forward: _ForwardResults) -> jax.Array | float:
    """Like `lse`."""
    if operands.sinks is None:
        return 0.0
    lse = _whole_lse(forward)
    sinks = shard_as(operands.sinks, jax.typeof(lse.sum(-2)))[..., None, :]
    return jnp.exp(jnp.where(sinks >= lse, 0, sinks - jnp.where(jnp.isinf(lse), 0, lse)))


def _with_bias_gradient(
    options: Options, inputs: _BackwardOperands, types: Types, name: str
) -> _BackwardResults:
    operands, forward, _, lse_grad = inputs
    bias, whole = getattr(operands, name), operands.with_heads("bias")
    assert whole is not None
    *batch, _, kv_heads, group, _ = operands.heads[0].shape
    if bias.shape[-1] == 1:
        # It moves all of a row's scores alike, which only a sink or the log-sum-exp can tell.
        results = _backward_kernel(options, inputs, types)
        rows = _sink_shares(operands, forward) * results.delta + (
            0 if lse_grad is None else lse_grad
        )
        gradient = sum_to(rows.swapaxes(-1, -2)[..., None], whole.shape)
    elif bias.shape[-2] == 1:
        # One row for each head of each sequence takes little memory, and fills the GPU.
        spread = jnp.broadcast_to(whole, (*batch, kv_heads, group, *bias.shape[-2:]))
        inputs = inputs._replace(operands=operands._replace(bias=None, head_bias=spread))
        results = _backward_kernel(options, inputs, {**types, "head_bias_grad": np.float32})
        assert results.head_bias_grad is not None
        gradient = sum_to(results.head_bias_grad, whole.shape)
    else:
        kernel = _backward_kernel if name == "head_bias" else _backward_kernel_on_all_heads
        results = kernel(options, inputs, {**types, f"{name}_grad": np.float32})
        gradient = getattr(results, f"{name}_grad")
    return results._replace(**{f"{name}_grad": gradient.reshape(bias.shape).astype(bias.dtype)})


def _backward_with_scale(
    options: Options, saved: _Saved, cotangents: _Outputs, wanted: Wanted
) -> _Gradients:
    """The scores depend on `scale * query`, so the scale's gradient follows from the queries'.

    At a scale of 0 that is 0 too. So the queries take the scale over there, and the kernel has 1.
    """
    operands, forward = saved
    heads, scale = operands.heads, operands.scale_factor
    assert scale is not None
    name, queries = heads._fields[0], heads[0]
    factor = jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))

    def scale_queries(x: jax.Array, scale: jax.Array) -> jax.Array:
        ratio = (1 + (scale - factor) / factor)[..., None, None, None, None]
        if isinstance(heads, Packed):
            ratio = jnp.where(jnp.arange(3)[:, None, None] == 0, ratio, 1)
        # Padding may hold NaN, which must not reach the sum in the scale's gradient.
        is_finite = jnp.isfinite(x)
        return jnp.where(is_finite, (jnp.where(is_finite, x, 0) * ratio).astype(x.dtype), x)

    scaled, pullback = jax.vjp(scale_queries, queries, scale)
    operands = operands._replace(heads=heads._replace(**{name: scaled}), scale_factor=factor)
    others = {x: dtype for x, dtype in wanted.items() if x != "scale_factor"}
    results, sinks_grad, _ = _backward(
        options, (operands, forward), cotangents, others | {name: queries.dtype}
    )
    scaled_grad = shard_as(getattr(results, f"{name}_grad"), jax.typeof(scaled))
    query_grad, scale_grad = pullback(scaled_grad)
    return _Gradients(results._replace(**{f"{name}_grad": query_grad}), sinks_grad, scale_grad)


class _Ends(NamedTuple):
    """So many of the first and the last queries get their results from elsewhere."""

    options: Options
    first: int
    last: int


class _WithEnds(NamedTuple):
    operands: Operands
    end_rows: jax.Array


class _EndGradients(NamedTuple):
    operands: _Gradients
    end_rows_grad: jax.Array


def _forward_with_ends(at: _Ends, x: _WithEnds, wanted: Wanted) -> tuple[_Outputs, _Saved]:
    """Saves the result after the rows are replaced, since keeping both would take a copy."""
    (out, lse), (operands, saved) = _forward(at.options, x.operands, wanted)
    out = ends.replace(out, -4, at.first, x.end_rows)
    if wanted:
        assert saved.lse is not None
        replaced = jnp.full_like(x.end_rows[..., 0].swapaxes(-2, -3), _REPLACED_LSE, jnp.float32)
        saved = saved._replace(out=out, lse=ends.replace(saved.lse, -2, at.first, replaced))
    return (out, lse), (operands, saved)


def _backward_with_ends(
    at: _Ends, saved: _Saved, cotangents: _Outputs, wanted: Wanted
) -> _EndGradients:
    out_grad = jnp.zeros_like(saved[1].out) if cotangents[0] is None else cotangents[0]
    gradients = _backward(at.options, saved, (out_grad, cotangents[1]), wanted)
    return _EndGradients(gradients, ends.of(out_grad, -4, at.first, at.last))


_attention = differentiable(_forward, _backward)
_attention_with_ends = differentiable(_forward_with_ends, _backward_with_ends)


def _for_kernels(
    options: Options, operands: Operands, convert: Callable[[jax.Array, int, np.dtype], jax.Array]
) -> tuple[Options, Operands]:
    """`convert(x, size, dtype)` gives an array the head size and the type that the kernels need."""
    dtype = operands.heads[0].dtype
    if options.soft_cap > MOST_FAST_CAP:
        options, dtype = options._replace(full_precision=True), np.dtype(np.float32)
    step = 16 // dtype.itemsize  # The kernels move heads 16 bytes at a time.
    heads = jax.tree.map(
        lambda x: convert(x, x.shape[-1] + -x.shape[-1] % step, dtype), operands.heads
    )
    return options, operands._replace(heads=heads)


def preview(options: Options, operands: Operands) -> Plan:
    if options.algorithm:
        return Plan(f"the kernels do not have the precision {options.algorithm}")
    if operands.heads[0].dtype == jnp.float64:
        name = operands.heads._fields[0]
        return Plan(f"{name} is float64, and the kernels take float32, bfloat16 and float16")
    options, operands = _for_kernels(
        options, operands, lambda x, size, dtype: stand_in((*x.shape[:-1], size), dtype)
    )
    values = operands.heads[-1]
    # These have no bearing on what the kernels can take, and are not yet in their form.
    operands = operands._replace(key_ranges=None, mask=None, head_mask=None)
    if options.split.is_local:  # Nor are those with a column for the keys of every device.
        operands = Operands(operands.heads)
    return _forward_kernel.plan(options, operands, {"out": values.dtype}, g=1, v=values.shape[-1])


def _pad(x: jax.Array, size: int, dtype: np.dtype) -> jax.Array:
    x, missing = x.astype(dtype), size - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _prepare(options: Options, operands: Operands) -> tuple[Options, Operands]:
    return _for_kernels(options, ranges.summarise(options, operands), _pad)


def _finish(options: Options, operands: Operands, out: jax.Array, lse: jax.Array | None) -> Result:
    values = operands.heads[-1]
    return ungroup(options, out[..., : values.shape[-1]].astype(values.dtype), lse)


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> Result:
    return _finish(options, operands, *_attention(*_prepare(options, operands)))


def _attend_each(options: Options, calls: list[Operands]) -> list[_Outputs]:
    """In one launch where they have the same shape, since a small call takes little else."""

    def attend(operands: Operands) -> _Outputs:
        return _attention(*_prepare(options, operands))

    if len(calls) == 1 or len({x.heads[0].shape for x in calls}) > 1:
        return [attend(x) for x in calls]
    results = jax.vmap(attend)(jax.tree.map(lambda *x: jnp.stack(x), *calls))
    return [jax.tree.map(operator.itemgetter(i), results) for i in range(len(calls))]


def compute_with_ends(
    options: Options, operands: Operands, first: Operands | None, last: Operands | None
) -> Result:
    """`compute`, but the first and the last queries get the results of other calls.

    There must be no bias, whose gradient would not leave those queries out.
    """
    outs, lses = zip(*_attend_each(options, [x for x in (first, last) if x]), strict=True)
    kernel_options, inner = _prepare(options, operands)
    at = _Ends(kernel_options, *(x.heads[0].shape[-4] if x else 0 for x in (first, last)))
    out, lse = _attention_with_ends(at, _WithEnds(inner, jnp.concatenate(outs, -4)))
    if lse is not None:
        lse = ends.replace(lse, -2, at.first, jnp.concatenate(lses, -2))
    return _finish(options, operands, out, lse)
