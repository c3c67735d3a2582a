"""The public functions."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_ops._core import checks
from jax_ops._core.dispatch import Operator
from jax_ops._core.implementation import Implementation
from jax_ops._core.modes import standard_modes
from jax_ops._core.split import AxisName
from jax_ops._pooling import arguments, geometry, kernels, reference, shares
from jax_ops._pooling.geometry import Padding, Sizes

_operator = Operator(
    shares.divided(kernels.compute), shares.divided(reference.compute), kernels.preview
)


@standard_modes()
def avg_pool(
    x: ArrayLike,
    kernel_size: Sequence[int],
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    dilation: Sizes = 1,
    channels_last: bool = False,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The mean of each window over one to three axes, with PyTorch's values.

    Args:
      x: `[..., *pooled axes]`, or with `channels_last` `[..., *pooled axes, C]`.
      kernel_size: An integer for each pooled axis, as in `(3,)` or `(2, 2)`.
      stride: An integer, or one for each axis. The default is the kernel.
      padding: An integer, an integer or a `(low, high)` pair for each axis, `"SAME"` or `"VALID"`.
        Each pad must be smaller than the dilated window.
      ceil_mode: Keep a last window that overhangs the padding, unless it starts past the input.
        The overhang never counts in the divisor.
      count_include_pad: Whether padding counts in the divisor.
      divisor_override: Divide every sum by this instead.
      dilation: The distance between a window's elements, as in ONNX: an integer, or one for each
        axis.
      channels_last: Whether the last axis holds channels. Neither layout is transposed.
      axis_name: The mesh axis that divides the first pooled axis. An Explicit mesh needs none.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The pooled array, in the layout and type of `x`.
    """
    x = checks.float_array("x", x)
    options = arguments.parse(
        x,
        geometry.count_axes("kernel_size", kernel_size),
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        channels_last,
        axis_name,
        implementation,
    )
    return _operator("avg_pool", [x], options, x)


@standard_modes()
def adaptive_avg_pool(
    x: ArrayLike,
    output_size: Sequence[int | None],
    *,
    channels_last: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """Pools one to three axes to a given size, with PyTorch's values.

    Of `m` outputs from `n` inputs, output `o` is the mean of those from `floor(o * n / m)` up to
    `ceil((o + 1) * n / m)`.

    Args:
      x: `[..., *pooled axes]`, or with `channels_last` `[..., *pooled axes, C]`.
      output_size: For each pooled axis an integer, which may exceed its size, or None to keep it.
      channels_last: Whether the last axis holds channels. Neither layout is transposed.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The pooled array, in the layout and type of `x`.
    """
    x = checks.float_array("x", x)
    options = arguments.parse_adaptive(x, output_size, channels_last, implementation)
    return _operator("adaptive_avg_pool", [x], options, x)


@standard_modes()
def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    layout: str = "NCDHW",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The mean of each window of a volume, with PyTorch's values.

    Args:
      x: `[..., D, H, W]` for `"NCDHW"`, or `[..., D, H, W, C]` for `"NDHWC"`.
      kernel_size: The window: an integer, or three.
      stride: An integer, or three. The default is the kernel.
      padding: An integer, three integers, three `(low, high)` pairs, `"SAME"` or `"VALID"`. Each
        pad must be smaller than the kernel.
      ceil_mode: Keep a last window that overhangs the padding, unless it starts past the input.
        The overhang never counts in the divisor.
      count_include_pad: Whether padding counts in the divisor.
      divisor_override: Divide every sum by this instead.
      layout: `"NCDHW"` or `"NDHWC"`. Neither is transposed.
      axis_name: The mesh axis that divides the depth. An Explicit mesh needs none.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The pooled array, in the layout and type of `x`.
    """
    x = checks.float_array("x", x)
    channels_last = checks.choice("layout", layout, ("NCDHW", "NDHWC")) == "NDHWC"
    options = arguments.parse(
        x,
        3,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        1,
        channels_last,
        axis_name,
        implementation,
    )
    return _operator("avg_pool3d", [x], options, x)


def avg_pool3d_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
) -> tuple[int, int, int]:
    """The depth, height and width of `avg_pool3d`'s result for an input of `input_size`."""
    size = geometry.extents("input_size", input_size, 3, least=0)
    depth, height, width = geometry.sliding(size, kernel_size, stride, padding, ceil_mode)
    return depth.output, height.output, width.output
