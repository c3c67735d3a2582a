"""Checks the arguments, and puts them in one form for the kernels and the reference."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._core import checks
from jax_ops._core.implementation import Implementation, resolve
from jax_ops._core.split import AxisName, Split
from jax_ops._core.symbolic import is_static, known_below
from jax_ops._pooling import geometry
from jax_ops._pooling.geometry import Axis, Padding, Sizes

_MOST_WINDOWS = 2**40  # More than any memory holds.


class Options(NamedTuple):
    """The tuples are the fields of each pooled `Axis`."""

    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_low: tuple[int, ...]
    pad_high: tuple[int, ...]
    channels_last: bool = False
    adaptive: bool = False
    """The windows follow from the two sizes alone."""
    count_include_pad: bool = True
    divisor_override: float = 0.0
    """0 for none."""
    implementation: Implementation = None
    split: Split = Split()
    """Of the first pooled axis, whose sizes above are those of all the shares together."""

    @property
    def axes(self) -> list[Axis]:
        return list(map(Axis._make, zip(*self[: len(Axis._fields)], strict=True)))

    def first_axis(self, x: jax.Array) -> int:
        return x.ndim - self.channels_last - len(self.kernel)

    def over(self, axes: Sequence[Axis]) -> "Options":
        return self._replace(**_by_field(axes))


_AXIS_OPTIONS = Options._fields[: len(Axis._fields)]


def parse(
    x: jax.Array,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: float | None,
    dilation: Sizes,
    channels_last: bool,
    axis_name: AxisName,
    implementation: Implementation,
) -> Options:
    channels_last = checks.flag("channels_last", channels_last)
    first, *others = _pooled_size(x, rank, channels_last)
    split = Split.of(axis_name, x, -rank - channels_last)
    size = split.whole(first), *others
    dtype = checks.sum_type(x)
    least = checks.divisor_range(dtype)[0]
    if (
        divisor_override is not None
        and abs(checks.real("divisor_override", divisor_override, dtype)) < least
    ):
        raise ValueError(
            f"divisor_override must be a number other than 0 (at least {least:.0e} in size), "
            f"or None, got {divisor_override}"
        )
    axes = geometry.sliding(size, kernel_size, stride, padding, ceil_mode, dilation)
    return _options(axes, f"kernel_size {kernel_size!r} with padding {padding!r}")._replace(
        channels_last=channels_last,
        count_include_pad=checks.flag("count_include_pad", count_include_pad),
        divisor_override=float(divisor_override or 0),
        split=split,
        implementation=resolve(implementation),
    )


def parse_adaptive(
    x: jax.Array,
    output_size: Sequence[int | None],
    channels_last: bool,
    implementation: Implementation,
) -> Options:
    channels_last = checks.flag("channels_last", channels_last)
    size = _pooled_size(x, geometry.count_axes("output_size", output_size), channels_last)
    sizes = [
        (n, n if m is None else geometry.extent("output_size", m, least=0))
        for n, m in zip(size, output_size, strict=True)
    ]
    if any(n == 0 and m != 0 for n, m in sizes):
        raise ValueError(
            f"output_size must be 0 or None for an empty axis, got {output_size!r} for x of shape "
            f"{x.shape}"
        )
    # Equal windows have faster kernels.
    adaptive = not all(n == m or (is_static(n) and m and n % m == 0) for n, m in sizes)
    axes = [Axis(n, m) if adaptive or n == m else Axis(n, m, n // m, n // m) for n, m in sizes]
    return _options(axes, f"output_size {output_size!r}")._replace(
        channels_last=channels_last, adaptive=adaptive, implementation=resolve(implementation)
    )


def parse_flax(
    shape: tuple[int, ...],
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: str | Sequence[Sequence[int]],
) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
    """The kernel, stride and pads."""
    rank = geometry.count_axes("window_shape", window_shape)
    if len(shape) <= rank:
        raise ValueError(f"inputs must have {rank} window axes and features, got shape {shape}")

    def check_length(name: str, value: Sequence[object]) -> None:
        if not geometry.is_sequence(value) or len(value) != rank:
            raise ValueError(f"{name} must have an entry for each of {rank} axes, got {value!r}")

    size, strides = shape[-1 - rank : -1], [1] * rank if strides is None else strides
    kernel = geometry.extents("window_shape", window_shape, rank)
    check_length("strides", strides)
    stride = geometry.extents("strides", strides, rank)
    if isinstance(padding, str):
        padding = padding.upper()
    else:
        check_length("padding", padding)
    pads = geometry.parse_pads(padding, size, kernel, stride, ("SAME", "SAME_LOWER", "VALID"))
    if any(
        max(p) >= k or (n != 0 and known_below(n, k - sum(p)))
        for n, k, p in zip(size, kernel, pads, strict=True)
    ):
        raise ValueError(
            f"window_shape {window_shape!r} must be larger than each pad, and fit in inputs of "
            f"shape {shape} with padding {padding!r}"
        )
    return kernel, stride, pads


def _pooled_size(x: jax.Array, rank: int, channels_last: bool) -> tuple[int, ...]:
    names = "DHW"[-rank:] + "C" * channels_last
    if x.ndim < len(names):
        raise ValueError(f"x must be [..., {', '.join(names)}], got shape {x.shape}")
    return x.shape[-len(names) :][:rank]


def _by_field(axes: Sequence[Axis]) -> dict[str, Any]:
    return dict(zip(_AXIS_OPTIONS, zip(*axes, strict=True), strict=True))


def _options(axes: Sequence[Axis], cause: str) -> Options:
    options = Options(**_by_field(axes))
    if known_below(_MOST_WINDOWS, math.prod(options.output_size)):
        raise ValueError(
            f"{cause} gives a result of size {options.output_size}, which no memory holds"
        )
    return options
