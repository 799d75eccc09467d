"""Operators on images and other [batch, channel, space...] tensors."""

from __future__ import annotations

from collections.abc import Sequence

from corepin.graph.rows.flow import USES_ROW_COUNT, Flow, MixingError, as_dim, varies
from corepin.graph.rows.sizes import Dim, Shape, quotient, times, unknown, unknowns
from corepin.graph.rows.step import MICROSOFT, Step, rule

_IDENTITY_AT_SCALE_ONE = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"}


@rule("Conv ConvInteger")
def _convolution(step: Step) -> Flow:
    return _convolved(step, step[1])


@rule("FusedConv", domain=MICROSOFT, rows=(0, 3))
def _fused_convolution(step: Step) -> Flow:
    step.require_rows(0, 0, 3)
    return _convolved(step, step[1])


@rule("QLinearConv")
def _quantized_convolution(step: Step) -> Flow:
    return _convolved(step, step[3])


@rule("ConvTranspose")
def _transposed_convolution(step: Step) -> Flow:
    batch, _, space = _parts(step)
    return Flow((batch, times(step[1].shape[1], step.attribute("group", 1)), *unknowns(len(space))))


@rule("AveragePool LpPool MaxPool")
@rule("QLinearAveragePool", domain=MICROSOFT)
def _pool(step: Step) -> Flow:
    # MaxPool's second output is left out: its indices count from the start of the batch.
    _, channels, space = _parts(step)
    return _assembled(step, channels, _windows(step, space, step.attribute("kernel_shape")))


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def _global_pool(step: Step) -> Flow:
    _, channels, space = _parts(step)
    return _assembled(step, channels, (1,) * len(space))


@rule("DepthToSpace")
def _depth_to_space(step: Step) -> Flow:
    (_, channels, space), block = _parts(step), step.attribute("blocksize")
    return _assembled(step, as_dim(quotient(channels, block**2)), tuple(times(dim, block) for dim in space))


@rule("SpaceToDepth")
def _space_to_depth(step: Step) -> Flow:
    (_, channels, space), block = _parts(step), step.attribute("blocksize")
    return _assembled(step, times(channels, block**2), tuple(as_dim(quotient(dim, block)) for dim in space))


@rule("GridSample", rows=(0, 1))
def _grid_sample(step: Step) -> Flow:
    step.require_rows(0, 0, 1)
    return Flow((*step[0].shape[:2], *step[1].shape[1:-1]))


@rule("Resize Upsample", sizes=(3,))
def _resize(step: Step) -> Flow:
    data = step[0]
    if step.attribute("coordinate_transformation_mode", "half_pixel") not in _IDENTITY_AT_SCALE_ONE:
        raise MixingError("shifts coordinates on every axis, the batch axis too")
    if step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise MixingError("keeps an aspect ratio, which the analysis does not follow")
    # With fewer axes, interpolation reads the next row with a weight of zero, which lets a NaN through.
    if data.has_rows and step.attribute("mode", "nearest") != "nearest" and (data.axis != 0 or data.rank < 4):
        raise MixingError("interpolates across rows")
    axes = [data.index(axis) for axis in step.attribute("axes") or range(data.rank)]
    if sizes := step.listed(3):
        lengths = dict(zip(axes, map(as_dim, sizes), strict=True))
    else:
        scales = step.listed(2 if step.opset >= 11 else 1, "scales") or []
        lengths = {axis: _scaled(data.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)}
    changed = {axis: length for axis, length in lengths.items() if length != data.shape[axis]}
    data.keep_off(changed, "resizes")
    if any(map(varies, changed.values())):
        raise MixingError(USES_ROW_COUNT)
    return data.resized(changed)


def _scaled(dim: Dim, scale: object) -> Dim:
    return times(dim, int(scale)) if isinstance(scale, float) and scale.is_integer() else unknown()


def _convolved(step: Step, weights: Flow) -> Flow:
    _, _, space = _parts(step)
    return _assembled(step, weights.shape[0], _windows(step, space, weights.shape[2:]))


def _parts(step: Step) -> tuple[Dim, Dim, Shape]:
    step[0].keep_first(min_rank=3)
    shape = step[0].shape
    return (shape[0], shape[-1], shape[1:-1]) if step.attribute("channels_last") else (shape[0], shape[1], shape[2:])


def _assembled(step: Step, channels: Dim, space: Shape) -> Flow:
    batch = step[0].shape[0]
    return Flow((batch, *space, channels) if step.attribute("channels_last") else (batch, channels, *space))


def _windows(step: Step, space: Shape, kernel: Sequence[Dim]) -> Shape:
    return tuple(_window_count(step, axis, len(space), dim, kernel[axis]) for axis, dim in enumerate(space))


def _window_count(step: Step, axis: int, rank: int, dim: Dim, kernel: Dim) -> Dim:
    stride: int = step.attribute("strides", [1] * rank)[axis]
    dilation: int = step.attribute("dilations", [1] * rank)[axis]
    padding = step.attribute("auto_pad", "NOTSET")
    pads: Sequence[int] = step.attribute("pads", [0] * 2 * rank)[axis::rank] if padding == "NOTSET" else (0, 0)
    if not isinstance(kernel, int):
        return unknown()
    if not isinstance(dim, int):
        same = (padding.startswith("SAME") and dilation == 1) or sum(pads) == dilation * (kernel - 1)
        return dim if stride == 1 and same else unknown()
    if padding.startswith("SAME"):
        return -(-dim // stride) if dilation == 1 and not step.attribute("ceil_mode") else unknown()
    room = dim + sum(pads) - dilation * (kernel - 1) - 1
    count = (-(-room // stride) if step.attribute("ceil_mode") else room // stride) + 1
    # Engines disagree about a window that does not fit, or that starts in the padding at the end.
    return count if room >= 0 and (count - 1) * stride < dim + pads[0] else unknown()
