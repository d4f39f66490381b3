"""What PyTorch rewrites before we see a graph: all that it can, but for the table's own rows."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from .rewrites import REWRITES
from .table import TABLE

aten = torch.ops.aten

# Operators that PyTorch can decompose, though it does not by default.
_FURTHER = """
    _adaptive_avg_pool2d _batch_norm_no_update _native_batch_norm_legit
    _native_batch_norm_legit_functional adaptive_max_pool2d addmv diagonal elu
    linalg_vector_norm max_unpool2d native_batch_norm upsample_bicubic2d upsample_bilinear2d
    unfold upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    _euclidean_dist
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    found = dict(core_aten_decompositions().items())
    found |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    found |= REWRITES
    return {operator: rule for operator, rule in found.items() if str(operator) not in TABLE}
