"""Finds the centres of clusters. Without its decorator, this is plain NumPy."""

from typing import Any

import numpy as np

import gpufuse


@gpufuse.jit
def improve(points: Any, centres: Any) -> tuple[Any, Any]:
    """One step of Lloyd's algorithm: the new centres, and each point's cluster."""
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    labels = distances.argmin(axis=1)
    members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
    counts = members.sum(axis=0)[:, None]
    return np.where(counts > 0, members.T @ points / np.maximum(counts, 1), centres), labels


def main() -> None:
    random = np.random.default_rng(0)
    truth = np.array([[-4, 0], [0, 5], [4, 0]], np.float32)
    points = np.tile(truth, (30_000, 1)) + random.standard_normal((90_000, 2), np.float32)
    with gpufuse.connect(start=True) as connection:
        resident, centres = connection.upload(points), connection.upload(points[:3])
        for _ in range(20):
            centres, _ = improve(resident, centres)
        print(np.round(np.asarray(centres), 1) + 0)


if __name__ == "__main__":
    main()
