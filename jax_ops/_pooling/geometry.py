"""Where the windows lie, from the arguments that say so."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._core import checks
from jax_ops._core.symbolic import is_static, known_below

Sizes = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]] | str

_MOST_EXTENT = 2**61  # Sums of three stay in 64 bits.


class Axis(NamedTuple):
    input: int
    output: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad_low: int = 0
    pad_high: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def sliding(
    size: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    ceil_mode: bool,
    dilation: Sizes = 1,
) -> list[Axis]:
    kernel = extents("kernel_size", kernel_size, len(size))
    stride = kernel if stride is None else extents("stride", stride, len(size))
    dilation = extents("dilation", dilation, len(size))
    described = f"kernel_size {kernel}" + f" with dilation {dilation}" * (max(dilation) > 1)
    spans = [extent(described, (k - 1) * d + 1) for k, d in zip(kernel, dilation, strict=True)]
    ceil_mode = checks.flag("ceil_mode", ceil_mode)
    pads = parse_pads(padding, size, spans, stride)
    axes = []
    for n, k, s, d, span, (low, high) in zip(
        size, kernel, stride, dilation, spans, pads, strict=True
    ):
        if max(low, high) >= span:
            raise ValueError(f"padding must be smaller than {described}, got {padding!r}")
        windows = (n + low + high - span + (s - 1 if ceil_mode else 0)) // s + 1
        # None starts past the input.
        windows = jax.core.min_dim(windows, -(-(n + low) // s)) if n else 0
        if n and known_below(windows, 1):
            raise ValueError(
                f"{described} leaves no window in an input of size {tuple(size)} "
                f"with padding {padding!r}"
            )
        axes.append(Axis(n, jax.core.max_dim(windows, 0), k, s, d if k > 1 else 1, low, high))
    return axes


def count_axes(name: str, value: Any) -> int:
    if not is_sequence(value) or not 1 <= len(value) <= 3:
        raise ValueError(f"{name} must have an entry for each of one to three axes, got {value!r}")
    return len(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0


def extents(name: str, value: object, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(extent(name, n, least) for n in _for_each_axis(name, value, rank))


def extent(name: str, value: object, least: int = 1) -> int:
    value = checks.integer(name, value, least)
    if value > _MOST_EXTENT:
        raise ValueError(f"{name} must be at most 2^61, got {value}")
    return value


def parse_pads(
    padding: Padding,
    size: Sequence[int],
    spans: Sequence[int],
    stride: Sequence[int],
    names: Sequence[str] = ("SAME", "VALID"),
) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        return _named_pads(checks.choice("padding", padding, names), size, spans, stride)
    entries = _for_each_axis("padding", padding, len(size))
    pairs = [pad if is_sequence(pad) else (pad, pad) for pad in entries]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must hold integers or (low, high) pairs, got {padding!r}")
    return [(checks.integer("padding", a, 0), checks.integer("padding", b, 0)) for a, b in pairs]


def _for_each_axis(name: str, value: Any, rank: int) -> list[Any]:
    items = list(value) if is_sequence(value) else [value]
    if len(items) not in (1, rank):
        raise ValueError(
            f"{name} must have one entry, or one for each of {rank} axes, got {value!r}"
        )
    return items * (rank // len(items))


def _named_pads(
    name: str, size: Sequence[int], spans: Sequence[int], stride: Sequence[int]
) -> list[tuple[int, int]]:
    """As `jax.lax.padtype_to_pads`."""
    pads = []
    for n, span, s in zip(size, spans, stride, strict=True):
        total = 0 if name == "VALID" else jax.core.max_dim(span - 1 - (n - 1) % s, 0)
        if not is_static(total):
            raise ValueError(
                f"padding {name!r} depends on the symbolic size {n}: make that a multiple of the "
                f"stride, {s}, or give the pads"
            )
        low = total - total // 2 if name == "SAME_LOWER" else total // 2
        pads.append((low, total - low))
    return pads
