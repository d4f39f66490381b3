"""Lets heat spread over a plate, and draws it. The plate stays on the device until the end.

python examples/heat.py heat.png        # needs Pillow
"""

import sys
from typing import Any

import numpy as np

import gpufuse

# Black, purple, red, yellow, white.
STOPS = np.array([[0, 0, 4], [87, 16, 110], [220, 70, 50], [250, 200, 40], [255, 255, 255]])
PALETTE = np.stack([np.interp(np.linspace(0, 4, 256), range(5), s) for s in STOPS.T], 1)


@gpufuse.jit
def diffuse(u: Any, rate: float, steps: int = 10) -> None:
    """In place. The rim keeps its temperature."""
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += rate * (around - 4 * u[1:-1, 1:-1])


@gpufuse.jit
def paint(u: Any) -> Any:
    levels = np.sqrt(u / u.max()) * 255
    return PALETTE.astype(np.uint8)[levels.astype(np.uint8)]


def main(path: str) -> None:
    from PIL import Image

    y, x = np.ogrid[-1:1:256j, -1:1:256j]
    spiral = np.cos(3 * np.arctan2(y, x) + 14 * np.hypot(x, y)) > 0.9
    with gpufuse.connect(start=True) as connection:
        plate = connection.upload((spiral & (np.hypot(x, y) < 0.85)).astype(np.float32))
        for _ in range(10):
            diffuse(plate, 0.2)
        Image.fromarray(np.asarray(paint(plate))).save(path)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "heat.png")
