"""Asks a handler what it would launch for a call, and what workspace it wants."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from jax_ops._core import extension as extensions
from jax_ops._core.call import Call, Slot
from jax_ops._core.device import H100, Device, local_device, why_unsupported
from jax_ops._core.sharding import mesh_axes
from jax_ops._core.symbolic import is_static

# What a symbolic size is taken for. The workspace still suffices for any other.
_NOMINAL_SIZE = 4096


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class Plan:
    obstacle: str = ""
    """Why the kernels cannot run the call."""
    why_xla: str = ""
    """Why XLA should, where the caller leaves the choice."""
    launches: Sequence[Launch] = ()
    workspace: Sequence[Slot] = ()
    extents: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Of the axes that the handler sizes."""
    portable: bool = False


_EMPTY = Plan(why_xla="an array is empty")


def ask(
    extension: ModuleType,
    call: Call,
    batch: int,
    device: Device,
    *,
    shards: int = 1,
    portable: bool = False,
) -> Plan:
    """The plan of one of the `shards` devices that divide `batch` calls evenly."""
    extents = dict(call.extents)
    if batch == 0 or 0 in (extents[axis] for x in call.operands + call.results for axis in x.axes):
        return _EMPTY

    def with_symbols_as(size: int) -> tuple:
        sizes = {axis: n if is_static(n) else size for axis, n in {"": batch, **extents}.items()}
        left = shards
        for axis in ("", *call.shardable):
            sizes[axis], left = -(-sizes[axis] // left), -(-left // sizes[axis])
        operands, results = (
            [(x.name, x.dtype.name, [sizes[axis] for axis in ("", *x.axes)]) for x in slots]
            for slots in (call.operands, call.results)
        )
        attributes = call.attributes() | {"portable": int(portable)}
        return extension.plan(call.target, operands, results, attributes, device[:3])

    obstacle, why_xla, launches, workspace, formulas = with_symbols_as(_NOMINAL_SIZE)
    if obstacle and not is_static(batch, *extents.values()):  # Only known sizes can be too large.
        obstacle = with_symbols_as(1)[0]
    return Plan(
        obstacle,
        why_xla,
        [Launch(*launch) for launch in launches],
        [Slot(name, np.dtype(dtype), axes) for name, axes, dtype in workspace],
        {
            axis: base + sum(-(-extents[other] // step) for other in along)
            for axis, base, along, step in formulas
        },
        portable,
    )


def choose(
    call: Call, result: ShapedArray, platform: str, *, devices: int = 1, is_saved: bool = False
) -> Plan:
    """What will run on `platform`, after `vmap` and sharding. XLA will if there is a `why_xla`.

    `result` is the call's first, and the compiler may divide the call among `devices`.
    """
    may_choose = call.options.implementation != "cuda"
    if call.tangents:
        return Plan(why_xla="forward-mode derivatives have no kernel")
    if platform != "cuda" and may_choose:
        return Plan(why_xla=f"the platform is {platform}")
    if may_choose and extensions.is_left_out(platform):
        return _fall_back("jax_ops was installed without its kernels")
    extension = extensions.for_platform(platform)
    device = None if is_saved else local_device(extension)
    if device and (reason := why_unsupported(extension, device)):
        if may_choose:
            return _fall_back(reason)
        raise RuntimeError(f'implementation="cuda" cannot run: {reason}')
    device = device or H100
    portable = not is_saved and is_portable()
    axes = call.results[0].axes
    batch = math.prod(result.shape[: result.ndim - len(axes)])
    shards = math.prod(
        result.sharding.mesh.shape[name]
        for axis, spec in zip(axes.rjust(result.ndim), result.sharding.spec, strict=True)
        for name in mesh_axes(spec)
        if axis in " " + call.shardable
    )
    plan = ask(extension, call, batch, device, shards=shards, portable=portable)
    if plan.obstacle and not may_choose:
        raise ValueError(f'implementation="cuda" cannot run {call.target}: {plan.obstacle}')
    if plan.obstacle or (plan.why_xla and (may_choose or plan is _EMPTY)):
        return Plan(why_xla=plan.obstacle or plan.why_xla)
    if devices > shards:
        # Auto axes are sharded later, and the smallest share wants the most workspace for each of
        # its elements. The handler plans again, for the share that it gets.
        least = ask(extension, call, batch, device, shards=devices, portable=portable)
        plan = dataclasses.replace(plan, workspace=least.workspace, extents=least.extents)
    return dataclasses.replace(plan, why_xla="")


@functools.cache
def _fall_back(reason: str) -> Plan:
    """Warns once for each reason."""
    warnings.warn(f"jax_ops runs on XLA, which is slower: {reason}", RuntimeWarning, stacklevel=1)
    return Plan(why_xla=reason)


def is_portable() -> bool:
    return os.environ.get("JAX_OPS_PORTABLE") == "1"
