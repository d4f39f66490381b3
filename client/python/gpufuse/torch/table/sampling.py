"""Reading pictures between their pixels."""

from functools import partial
from typing import Any

import torch

from ..errors import Unsupported
from ..sizes import surely_equal
from ..writer import Value, Writer
from .rows import row


def _smoothly(mode: str, w: Writer, x: Value, sizes: Any, aligns: bool, *scales: Any) -> str:
    """Resizing with `antialias`. PyTorch decomposes the other kinds."""
    is_by_sizes = all(
        scale is None or surely_equal(old * scale, new)
        for scale, old, new in zip(scales, x.shape[2:], sizes)
    )
    if aligns or not is_by_sizes or not x.dtype.is_floating_point:
        raise Unsupported("it is of integers, aligns corners, or has a scale that its size rounds")
    filtering = {"mode": mode, "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    return w.Resize(x, None, None, w.vector(sizes), axes=[2, 3], **filtering)


row("_upsample_bilinear2d_aa")(partial(_smoothly, "linear"))
row("_upsample_bicubic2d_aa")(partial(_smoothly, "cubic"))


@row("grid_sampler_2d grid_sampler_3d")
def _sample(w: Writer, x: Value, grid: Value, mode: int, border: int, aligns: bool) -> str:
    return w.GridSample(
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[border],
        align_corners=int(aligns),
    )


@row("torchvision::roi_align")
def _align_regions(w: Writer, x: Value, regions: Value, scale: Any, *numbers: Any) -> str:
    """Each region is a sample's number and four edges."""
    height, width, ratio, is_aligned = numbers
    return w.RoiAlign(
        x,
        w.slice(regions, 1, 1, None),
        w.cast(Value(w.Gather(regions, 0, axis=1), regions.dtype), torch.int64),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
        output_height=int(height),
        output_width=int(width),
        sampling_ratio=max(int(ratio), 0),
        spatial_scale=float(scale),
    )
