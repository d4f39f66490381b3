"""The suite's memory-bound workloads, as a user of JAX would write them."""

import os
from collections import deque

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it would take most of the GPU

import jax
import jax.numpy as jnp
import numpy as np

from timing import batch_time


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v


def add_layernorm(x, residual, gain, bias):
    normal = jax.nn.standardize((x + residual).astype(jnp.float32), epsilon=1e-5)
    return (normal * gain + bias).astype(x.dtype)


def masked_softmax(x, mask):
    return jax.nn.softmax((x * 0.125 + mask).astype(jnp.float32)).astype(x.dtype)


def depthwise(x, weight, bias):
    layout = {"dimension_numbers": ("NHWC", "OIHW", "NHWC"), "feature_group_count": len(weight)}
    return jax.nn.relu6(jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", **layout) + bias)


FUNCTIONS = {
    "chain": lambda a, b, c, d: jnp.tanh((a + b) * c - d),
    "bias_gelu": lambda x, bias: jax.nn.gelu(x + bias, approximate=False),
    "adam": adam,
    "add_layernorm": add_layernorm,
    "masked_softmax": masked_softmax,
    "column_sum": lambda a, b: (a * b).sum(0),
    "transpose_add": lambda a, b: a.T + b,
    "depthwise": depthwise,
}


def jitted(row):
    if row.graph not in FUNCTIONS:
        return None
    function = jax.jit(FUNCTIONS[row.graph])
    arguments = [jnp.resize(operand.block, operand.shape) for operand in row.inputs + row.constants]
    last = deque([function(*arguments)], maxlen=1)

    def time():
        return batch_time(
            lambda: last.append(function(*arguments)), lambda: jax.block_until_ready(last[0])
        )

    return [np.array(y).ravel() for y in jax.tree.leaves(last[0])], time
