"""Lowers a kernel's primitive to an XLA custom call that the SPMD partitioner can divide."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_ops._core.call import Call, Slot
from jax_ops._core.plan import Plan
from jax_ops._core.sharding import count_shards, mesh_axes, spec_for
from jax_ops._core.sums import sum_to
from jax_ops._core.symbolic import is_static

Axis = int | str
"""A batch axis by its number, or a core axis by its letter."""


class _Division(NamedTuple):
    """What the compiler may divide among devices."""

    rank: int = 0
    """So many of the first batch axes."""
    axes: str = ""
    """These core axes."""
    last_shards: int = 1
    """The number of shards of the last batch axis divides this."""


def lower(
    call: Call, plan: Plan, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    """The workspace becomes further results, which nothing reads."""
    given, wanted = (cast(list[ShapedArray], x) for x in (ctx.avals_in, ctx.avals_out))
    mesh = wanted[0].sharding.mesh
    if count_devices(ctx) == 1 or mesh.empty or mesh.auto_axes:
        return _lower_folded(call, plan, ctx, operands)

    # Only what the first result's type divides is made ready for that. But the partitioner would
    # follow any operand or later use, and cut up a shared operand of size 1.
    leading = tuple(wanted[0].sharding.spec)[: len(call.batch_shape(given))]

    def following(aval: ShapedArray) -> ShapedArray:
        if all(own in (None, x) for own, x in zip(aval.sharding.spec, leading, strict=False)):
            return aval
        return aval.update(sharding=aval.sharding.update(spec=spec_for(aval.shape, leading)))

    inner = ctx.replace(avals_in=list(map(following, given)))
    results = _lower_folded(call, plan, inner, _reshard(ctx, operands, given, inner.avals_in))
    return _reshard(ctx, results, wanted, wanted)


def _reshard(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[ir.Value],
    given: Sequence[Any],
    wanted: Sequence[Any],
) -> Sequence[ir.Value]:
    mesh = cast(ShapedArray, ctx.avals_out[0]).sharding.mesh
    shardings = [x.sharding.update(mesh=mesh) for x in wanted]
    reshard = mlir.lower_fun(lambda *arrays: jax.sharding.reshard(list(arrays), shardings))
    return reshard(ctx.replace(avals_in=given, avals_out=wanted), *values)


def _lower_folded(
    call: Call, plan: Plan, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value]
) -> list[ir.Value]:
    given, wanted = (cast(list[ShapedArray], x) for x in (ctx.avals_in, ctx.avals_out))
    batch, division = call.batch_shape(given), _find_division(call, wanted[0], count_devices(ctx))
    if not _suits_folding(call, given, division.last_shards):
        return _lower(call, plan, ctx, operands, division)

    # The partitioner divides every operand alike, so a shared one is copied along any axis that it
    # may divide. With the last batch axis as [shards, rest], it never divides the rest.
    def folded(aval: ShapedArray) -> ShapedArray:
        shape, last, shards = aval.shape, len(batch) - 1, division.last_shards
        pair = (1, 1) if shape[last] == 1 else (shards, shape[last] // shards)
        spec = tuple(aval.sharding.spec)
        sharding = aval.sharding.update(spec=jax.P(*spec[: last + 1], None, *spec[last + 1 :]))
        return aval.update((*shape[:last], *pair, *shape[last + 1 :]), sharding=sharding)

    inner = ctx.replace(avals_in=list(map(folded, given)), avals_out=list(map(folded, wanted)))
    results = _lower(call, plan, inner, list(map(_reshape, operands, inner.avals_in)), division)
    return list(map(_reshape, results, wanted))


def _find_division(call: Call, result: ShapedArray, devices: int) -> _Division:
    """An Explicit mesh shows in the first result's type what is divided."""
    axes, mesh = call.results[0].axes, result.sharding.mesh
    rank = result.ndim - len(axes)
    if devices == 1:
        return _Division()
    if mesh.empty or mesh.auto_axes:
        return _Division(rank, call.shardable, devices)
    shards = [count_shards(mesh, mesh_axes(entry)) for entry in result.sharding.spec]
    return _Division(
        max((i + 1 for i in range(rank) if shards[i] > 1), default=0),
        "".join(axis for axis in call.shardable if shards[rank + axes.index(axis)] > 1),
        shards[rank - 1] if rank else 1,
    )


def _suits_folding(call: Call, avals: Sequence[ShapedArray], shards: int) -> bool:
    batch = call.batch_shape(avals)
    if not (batch and is_static(*batch, *dict(call.extents).values())) or batch[-1] % shards:
        return False
    pairs = zip(call.operands, avals, strict=True)
    return batch[-1] > shards > 1 and any(
        x.shared and x.axes and aval.shape[len(batch) - 1] == 1 for x, aval in pairs
    )


def _reshape(value: ir.Value, like: Any) -> ir.Value:
    element = ir.RankedTensorType(value.type).element_type
    return stablehlo.reshape(ir.RankedTensorType.get(like.shape, element), value)


def _lower(
    call: Call,
    plan: Plan,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
    division: _Division,
) -> list[ir.Value]:
    given_avals, wanted = (cast(list[ShapedArray], x) for x in (ctx.avals_in, ctx.avals_out))
    batch = call.batch_shape(given_avals)
    outputs = (*call.results, *plan.workspace)
    operand_names, result_names = ([x.name for x in slots] for slots in (call.operands, outputs))
    names = [*operand_names, *result_names]
    partitioned = count_devices(ctx) > 1
    # The partitioner divides leading axes only. So shardable core axes are listed right after the
    # batch axes, with a layout that keeps them where they are in memory: XLA then makes no copy.
    hoisted = division.axes
    extents: dict[Axis, int] = dict([*enumerate(batch), *plan.extents.items(), *call.extents])
    batch_axes: list[Axis] = [*range(len(batch))]
    own = {x.name: [*batch_axes, *x.axes] for x in (*call.operands, *outputs)}
    # A buffer without such an axis is copied along it, outermost, so each device has it whole.
    stored = {name: [*(a for a in hoisted if a not in own[name]), *own[name]] for name in names}
    leading = [*batch_axes, *hoisted]
    listed = {name: leading + [a for a in stored[name] if a not in leading] for name in names}

    def listed_aval(slot: Slot, shape: tuple[int, ...] = ()) -> ShapedArray:
        whole = [extents[axis] for axis in listed[slot.name]]
        if slot.shared and shape:  # Handlers take size 1 only in the last batch axes.
            rank = max([division.rank, *(i + 1 for i in range(len(batch)) if shape[i] != 1)])
            whole[rank : len(batch)] = shape[rank : len(batch)]
        return ShapedArray(tuple(whole), slot.dtype)

    def positions(axes: Sequence[Axis], among: list[Axis]) -> list[int]:
        return [among.index(axis) for axis in axes]

    def layouts(buffers: Sequence[str]) -> list[list[int]]:
        """Minor to major."""
        return [positions(stored[name], listed[name])[::-1] for name in buffers]

    avals_in = [listed_aval(x, a.shape) for x, a in zip(call.operands, given_avals, strict=True)]
    avals_out = [listed_aval(x, a.shape) for x, a in zip(call.results, wanted, strict=True)]
    avals_out += map(listed_aval, plan.workspace)
    attributes = call.attributes() | ({"portable": 1} if plan.portable else {})
    if _has_several_devices(ctx):
        attributes["preload"] = 1
    extra_attributes = {}
    if partitioned:
        extra_attributes = _sharding_attributes(
            listed, operand_names, [*avals_in, *avals_out], leading, batch_axes[division.rank :]
        )
    results = jax.ffi.ffi_lowering(
        call.target,
        operand_layouts=layouts(operand_names),
        result_layouts=layouts(result_names),
        operand_output_aliases={
            operand_names.index(operand): result_names.index(result)
            for result, operand in call.aliases
            if operand in operand_names and result in result_names
        },
        extra_attributes=extra_attributes,
    )(
        ctx.replace(avals_in=avals_in, avals_out=avals_out),
        *(
            _rearrange(ctx, value, given, aval.shape, positions(own[name], listed[name]))
            for name, value, given, aval in zip(
                operand_names, operands, given_avals, avals_in, strict=True
            )
        ),
        operands=" ".join(operand_names),
        results=" ".join(result_names),
        hoisted_axes=hoisted,
        **{
            name: np.int64(x) if isinstance(x, int) else np.float64(x)
            for name, x in attributes.items()
        },
    )

    def deliver(name: str, value: ir.Value, made: ShapedArray, aval: ShapedArray) -> ir.Value:
        whole = aval.update(tuple(made.shape[i] for i in positions(own[name], listed[name])))
        value = _rearrange(ctx, value, made, whole.shape, positions(listed[name], own[name]))
        if whole.shape == aval.shape:
            return _kept_apart(value)
        add_up = mlir.lower_fun(lambda x: [sum_to(x, aval.shape)])
        return add_up(ctx.replace(avals_in=[whole], avals_out=[aval]), value)[0]

    return list(map(deliver, result_names, cast(list[ir.Value], results), avals_out, wanted))


def _kept_apart(result: ir.Value) -> ir.Value:
    """Gives a result a buffer of its own.

    For `x.at[:n].set(f(x[:n]))` XLA would otherwise have the kernel write over what it is reading.
    """
    return stablehlo.OptimizationBarrierOp([result]).results[0]


def count_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Among how many the compiler may still divide this call."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _has_several_devices(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program may hold collectives, beside which no kernel may be loaded."""
    mesh = getattr(ctx.module_context.axis_context, "mesh", None)
    return (count_devices(ctx) if mesh is None else mesh.size) > 1


def _rearrange(
    ctx: mlir.LoweringRuleContext,
    value: ir.Value,
    aval: ShapedArray,
    shape: tuple[int, ...],
    destinations: list[int],
) -> ir.Value:
    """Moves axis `i` of `value` to `destinations[i]`, and broadcasts to `shape`."""
    order = np.argsort(destinations).tolist()
    if destinations != sorted(destinations):
        value = stablehlo.transpose(value, mlir.dense_int_array(order))
    current = ShapedArray(tuple(aval.shape[axis] for axis in order), aval.dtype)
    if current.shape == shape:
        return value
    if is_static(*shape):
        wider = ir.RankedTensorType.get(shape, ir.RankedTensorType(value.type).element_type)
        return stablehlo.broadcast_in_dim(wider, value, mlir.dense_int_array(sorted(destinations)))
    # Only JAX can work out the symbolic sizes.
    broadcast = mlir.lower_fun(lambda x: [jax.lax.broadcast_in_dim(x, shape, sorted(destinations))])
    return broadcast(
        ctx.replace(avals_in=[current], avals_out=[ShapedArray(shape, aval.dtype)]), value
    )[0]


def _sharding_attributes(
    axes: Mapping[str, list[Axis]],
    operands: Sequence[str],
    avals: Sequence[ShapedArray],
    leading: list[Axis],
    undivided: list[Axis],
) -> dict[str, ir.Attribute]:
    """Says, to both Shardy and the partitioner, that only the `leading` axes may be divided."""
    # Where a shared buffer has size 1, that axis is another factor.
    shapes = dict(zip(axes, (aval.shape for aval in avals), strict=True))
    axes = {
        name: [
            f"{a} shared" if a in undivided and n == 1 else a
            for a, n in zip(x, shapes[name], strict=True)
        ]
        for name, x in axes.items()
    }
    extents = {a: n for name in axes for a, n in zip(axes[name], shapes[name], strict=True)}
    labels = list(extents)
    # Shardy's factors are named i to z, then z_1 and on.
    factor = {a: chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i, a in enumerate(labels)}

    def mappings(names: Sequence[str]) -> str:
        return ", ".join(f"[{', '.join(factor[label] for label in axes[name])}]" for name in names)

    results = [name for name in axes if name not in operands]
    sizes = ", ".join(f"{factor[label]}={extents[label]}" for label in labels)
    whole = ", ".join(
        factor[label] for label in labels if label in undivided or label not in leading
    )
    rule = (
        f"#sdy.op_sharding_rule<({mappings(operands)})->({mappings(results)}) {{{sizes}}}"
        f"{f' need_replication={{{whole}}}' if whole else ''}, custom>"
    )
    batch_rank: dict[str, ir.Attribute] = {"num_batch_dims": ir.StringAttr.get(str(len(leading)))}
    attributes: dict[str, ir.Attribute] = {"mhlo.frontend_attributes": ir.DictAttr.get(batch_rank)}
    # A rule holds sizes. With none, Shardy gives every device the whole call.
    if is_static(*extents.values()):
        attributes["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return attributes
