"""The one factory: a kernel becomes a JAX primitive with all its rules.

Every operand and result is `[*batch, *core]`. The kernel names each core axis with a letter, and
the batch axes, which all buffers have equally many of, broadcast against each other. `vmap` adds a
batch axis, so it never loops.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_ops._core import call as calls
from jax_ops._core import custom_call, extension, plan
from jax_ops._core.buffers import Buffer, buffers_of, declared, leaves_by_name, names_in_place
from jax_ops._core.call import Call, Slot
from jax_ops._core.device import H100, local_device, why_unsupported
from jax_ops._core.gradient import Wanted
from jax_ops._core.modes import standard_modes
from jax_ops._core.sharding import leave_to_compiler, mesh_axes, shard_as, vary_together
from jax_ops._core.sums import sum_to

Options = TypeVar("Options", bound=calls.Options)
Operands = TypeVar("Operands", bound=tuple)
Results = TypeVar("Results", bound=tuple)

Extents = Mapping[str, int]
Types = Mapping[str, DTypeLike | None]


class Kernel(Generic[Options, Operands, Results]):
    """A callable for one FFI target. Its operands and results are named tuples of `Buffer`s."""

    def __init__(
        self,
        target: str,
        results: type[Results],
        reference: Callable[[Options, Operands, Extents], Results],
        *,
        aliases: Mapping[str, str] | None = None,
        shardable: str = "",
        reorder: Callable[[str], str] = str,
        pullback: Callable[[Options, Operands, Results, Wanted], tuple] | None = None,
        transpose: Callable[[Options, Results], Operands] | None = None,
    ) -> None:
        """
        Args:
          target: As in `cuda/ffi/targets.h`.
          results: Their class.
          reference: The results of one batch element, in plain `jax.numpy`. It runs where the
            kernel does not, and supplies the kernel's own derivatives.
          aliases: For a result, the operand whose memory it takes over.
          shardable: Core axes that the kernel treats as independent, so that devices can divide
            them. Every result must have them. An operand that lacks one is copied along it.
          reorder: Changes the order of each buffer's axes, for another layout.
          pullback: A backward rule, as for `differentiable`, that needs only the operands. The
            kernel then has both modes of differentiation.
          transpose: For a linear map of one operand, which is then its own derivative.
        """
        self._target, self._results, self._reference = target, results, reference
        self._aliases, self._shardable = tuple((aliases or {}).items()), shardable
        self._reorder, self._pullback, self._transposed = reorder, pullback, transpose
        self._primitive = primitive = Primitive(target)
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(_abstract_eval)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        pe.dce_rules[primitive] = _drop_unused
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        mlir.register_lowering(primitive, functools.partial(self._lower, "cuda"), "cuda")

    def __call__(
        self, options: Options, operands: Operands, types: Types, **extents: int
    ) -> Results:
        """Runs the kernel, leaving out the operands and the results whose types are None.

        `extents` gives the axes that only results have.
        """
        call = self._describe(options, operands, types, extents)
        arrays = leaves_by_name(vary_together(operands) if self._pullback else operands)
        results = self._primitive.bind(*(arrays[x.name] for x in call.operands), call=call)
        return self._name_results(call, results)

    def plan(
        self, options: Options, operands: Operands, types: Types, mapped: int = 1, **extents: int
    ) -> plan.Plan:
        """The plan of such a call, `mapped` times over, as far as tracing can tell.

        The operands may be stand-ins. The plan that counts is made at lowering.
        """
        call, batch = self._size_up(options, operands, types, extents)
        planner = extension.for_any_platform()
        return plan.ask(planner, call, mapped * batch, H100) if planner else plan.Plan()

    def wins_here(self, options: Options, operands: Operands, types: Types, **extents: int) -> bool:
        """Whether this machine's GPU would run such a call, and faster than XLA."""
        if not (planner := extension.for_any_platform()):
            return False
        call, batch = self._size_up(options, operands, types, extents)
        device = local_device(planner)
        if device and why_unsupported(planner, device):
            return False
        made = plan.ask(planner, call, batch, device or H100, portable=plan.is_portable())
        return not (made.obstacle or made.why_xla)

    def _size_up(
        self, options: Options, operands: Operands, types: Types, extents: Extents
    ) -> tuple[Call, int]:
        call, arrays = self._describe(options, operands, types, extents), leaves_by_name(operands)
        return call, math.prod(call.batch_shape([arrays[x.name] for x in call.operands]))

    def _describe(
        self, options: Options, operands: Operands, types: Types, extents: Extents
    ) -> Call:
        def slot(name: str, dtype: DTypeLike, buffer: Buffer) -> Slot:
            return Slot(name, np.dtype(dtype), self._reorder(buffer.axes), *buffer[1:])

        arrays = leaves_by_name(operands)
        inputs = [slot(name, arrays[name].dtype, x) for name, x in buffers_of(operands).items()]
        # The partitioner follows the first operand's sharding, so that must be a full-sized one.
        inputs.sort(key=lambda x: x.shared)
        extents = dict(extents)
        for x in inputs:
            extents.update(zip(x.axes[::-1], arrays[x.name].shape[::-1], strict=False))
        buffers = declared(self._results)
        return Call(
            self._target,
            options,
            names_in_place(operands),
            tuple(inputs),
            tuple(slot(name, x, buffers[name]) for name, x in types.items() if x is not None),
            tuple(sorted(extents.items())),
            self._aliases,
            self._shardable,
        )

    def _name_results(self, call: Call, arrays: Sequence[jax.Array]) -> Results:
        return self._results(**{x.name: a for x, a in zip(call.results, arrays, strict=True)})

    def _batch(
        self, _: object, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int | None]]:
        if all(axis is None for axis in axes):
            return self._primitive.bind(*operands, call=call), [None] * len(call.results)
        moved = [
            x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        size = jnp.broadcast_shapes(*(x.shape[:1] for x in moved))
        for i, operand in enumerate(call.operands):  # Each mapped call has a gradient of its own.
            if any(call.is_summed(operand, result) for result in call.results):
                moved[i] = jnp.broadcast_to(moved[i], size + moved[i].shape[1:])
        return self._primitive.bind(*moved, call=call), [0] * len(call.results)

    def _jvp(
        self, operands: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, call: Call
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """With no pullback or transpose this serves second derivatives alone."""
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        results = self._primitive.bind(*operands, call=call)
        if self._transposed:
            return results, self._primitive.bind(*moving.values(), call=call)
        if self._pullback and not call.tangents:
            slots = (*call.operands, *(call.operands[i] for i in moving))
            linear = dataclasses.replace(call, operands=slots, tangents=len(moving))
            return results, self._primitive.bind(*operands, *moving.values(), call=linear)
        return results, push_forward(
            functools.partial(self._run_reference, call=call), operands, moving
        )

    def _transpose(
        self, cotangents: Sequence[jax.Array | ad.Zero], *operands: Any, call: Call
    ) -> list[jax.Array | None]:
        options = cast(Options, call.options)
        seeds = self._name_results(call, list(map(ad.instantiate_zeros, cotangents)))
        if self._transposed:
            return [shard_as(self._transposed(options, seeds)[0], operands[0].aval)]
        assert self._pullback and call.tangents, "only the tangents' call is linear"
        pairs = list(zip(call.operands, operands, strict=True))
        wanted = {slot.name: slot.dtype for slot, x in pairs if ad.is_undefined_primal(x)}
        primals = _name_operands(call, operands[: -call.tangents])
        with standard_modes():
            computed = leaves_by_name(self._pullback(options, primals, seeds, wanted))

        return [
            shard_as(sum_to(computed[f"{slot.name}_grad"], x.aval.shape), x.aval)
            if ad.is_undefined_primal(x)
            else None
            for slot, x in pairs
        ]

    @standard_modes()
    def _run_reference(self, *operands: jax.Array, call: Call) -> list[jax.Array]:
        if call.tangents:
            slots, primals = call.operands[: -call.tangents], operands[: -call.tangents]
            moving = dict(
                zip(
                    map(slots.index, call.operands[len(slots) :]),
                    operands[len(slots) :],
                    strict=True,
                )
            )
            plain = dataclasses.replace(call, operands=slots, tangents=0)
            widened = list(primals)
            for i, tangent in moving.items():  # vmap may have mapped only one of the two.
                shape = jnp.broadcast_shapes(primals[i].shape, tangent.shape)
                widened[i], moving[i] = (jnp.broadcast_to(x, shape) for x in (primals[i], tangent))
            return push_forward(functools.partial(self._run_reference, call=plain), widened, moving)
        avals = [jax.typeof(x) for x in operands]
        batch = call.batch_shape(avals)
        options = cast(Options, call.options)

        def element(*cores: jax.Array) -> list[jax.Array]:
            results = self._reference(options, _name_operands(call, cores), dict(call.extents))
            return [getattr(results, x.name).astype(x.dtype) for x in call.results]

        def batched(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            # An operand is not mapped along an axis that it shares, so that XLA does not copy it.
            shared = [[i for i, n in enumerate(batch) if x.shape[i] != n] for x in arrays]
            mapped: Callable[..., list[jax.Array]] = element
            for axis in reversed(range(len(batch))):
                mapped = jax.vmap(mapped, tuple(None if axis in axes else 0 for axes in shared))
            pairs = zip(mapped(*map(jax.lax.squeeze, arrays, shared)), results, strict=True)
            return [sum_to(x, aval.shape) for x, aval in pairs]

        results = _abstract_eval(*avals, call=call)
        return leave_to_compiler(batched, operands, [aval.sharding.spec for aval in results])

    def _lower(
        self, platform: str | None, ctx: mlir.LoweringRuleContext, *operands: ir.Value, call: Call
    ) -> Sequence[ir.Value]:
        chosen = plan.choose(
            call,
            ctx.avals_out[0],
            platform or (ctx.platforms or ctx.module_context.platforms)[0],
            devices=custom_call.count_devices(ctx),
            is_saved=ctx.module_context.lowering_parameters.for_export,
        )
        if chosen.why_xla:
            return mlir.lower_fun(self._run_reference)(ctx, *operands, call=call)
        return custom_call.lower(call, chosen, ctx, operands)


def _name_operands(call: Call, arrays: Sequence[jax.Array]) -> Any:
    named = {slot.name: x for slot, x in zip(call.operands, arrays, strict=False)}
    return jax.tree.map(named.get, call.structure)


def push_forward(
    function: Callable[..., list[jax.Array]],
    operands: Sequence[jax.Array],
    tangents: dict[int, jax.Array],
) -> list[jax.Array]:
    """The results' tangents, from those of some operands."""

    def of_moving(moving: dict[int, jax.Array]) -> list[jax.Array]:
        return function(*(moving.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_moving, ({i: operands[i] for i in tangents},), (tangents,))[1]


def _abstract_eval(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    batch = call.batch_shape(avals)
    # On an Explicit mesh, a result's axis is sharded as the first operand that shards it.
    specs: dict[object, object] = {}
    taken: set[str] = set()
    for slot, aval in zip(call.operands, avals, strict=True):
        for label, spec in zip((*range(len(batch)), *slot.axes), aval.sharding.spec, strict=True):
            if mesh_axes(spec) and label not in specs and taken.isdisjoint(mesh_axes(spec)):
                specs[label] = spec
                taken.update(mesh_axes(spec))
    # Updating an operand's type carries along its mesh and its varying shard_map axes.
    like = max(avals, key=lambda a: (len(a.mat.varying), not a.sharding.mesh.empty))
    results = []
    for slot in call.results:
        own = call.batch_shape_of(slot, avals)
        labels = (*(i if n == batch[i] else None for i, n in enumerate(own)), *slot.axes)
        sharding = like.sharding.update(spec=PartitionSpec(*map(specs.get, labels)))
        shape = own + call.core_shape(slot)
        results.append(like.update(shape, slot.dtype, weak_type=False, sharding=sharding))
    return results


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Keeps a gradient that nobody reads from being computed, as under `jax.checkpoint`."""
    equation: JaxprEqn = rest[-1]  # What comes before it depends on the version of JAX.
    call: Call = equation.params["call"]
    if not any(used):
        return [False] * len(call.operands), None
    keep_result = [read or not x.optional for x, read in zip(call.results, used, strict=True)]
    dropped = {x.name for x, kept in zip(call.results, keep_result, strict=True) if not kept}
    spare = {operand for result, operand in call.aliases if result in dropped}
    keep_operand = [not (x.optional and x.name in spare) for x in call.operands]
    call = dataclasses.replace(
        call,
        operands=tuple(itertools.compress(call.operands, keep_operand)),
        results=tuple(itertools.compress(call.results, keep_result)),
    )
    return keep_operand, equation.replace(
        invars=list(itertools.compress(equation.invars, keep_operand)),
        outvars=list(itertools.compress(equation.outvars, keep_result)),
        params={"call": call},
    )
