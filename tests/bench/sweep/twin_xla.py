"""The operators of memory-bound graphs, as a user of JAX would write them."""

from functools import partial

import jax
import jax.numpy as jnp

from sweep.twin import BY_NAME, SHARED, twin_of

jax.config.update("jax_enable_x64", True)

TYPES = {"i8": jnp.int8, "f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32}


def reducing(function):
    return lambda x, axes, keepdims=1: function(x, axis=tuple(axes), keepdims=bool(keepdims))


def layer_norm(x, gain, bias):
    normal = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
    return normal.astype(x.dtype) * gain + bias


TABLE = (
    {op: function for op, function in SHARED.items() if op != "MatMul"}
    | {op: getattr(jnp, op.lower()) for op in BY_NAME}
    | {op: getattr(jax.nn, op.lower()) for op in ["Relu", "Sigmoid", "Mish", "Softplus", "Elu"]}
    | {
        "Gelu": partial(jax.nn.gelu, approximate=False),
        "HardSwish": jax.nn.hard_swish,
        "Erf": jax.lax.erf,
        "Cast": lambda x, to: x.astype(TYPES[to]),
        "Transpose": lambda x, perm: x.transpose(perm),
        "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
        "Pad": lambda x, pads, mode: jnp.pad(x, list(zip(pads, pads[x.ndim :])), mode),
        "Gather": lambda x, at, axis=0: jnp.take(x, at, axis),
        "GatherElements": jnp.take_along_axis,
        "Trilu": lambda x, upper: jnp.triu(x) if upper else jnp.tril(x),
        "ReduceSum": reducing(jnp.sum),
        "ReduceMean": reducing(jnp.mean),
        "ReduceMax": reducing(jnp.max),
        "ReduceL2": reducing(jnp.linalg.vector_norm),
        "ReduceLogSumExp": reducing(jax.nn.logsumexp),
        "ArgMax": partial(jnp.argmax, keepdims=True),
        "ArgMin": partial(jnp.argmin, keepdims=True),
        "CumSum": jnp.cumsum,
        "Softmax": jax.nn.softmax,
        "LogSoftmax": jax.nn.log_softmax,
        "LayerNormalization": layer_norm,
    }
)


def call_of(sketch, arrays):
    """The compiled twin, bound to copies of the arrays. None if the table lacks an operator."""
    if any(op["op"] not in TABLE for op in sketch.ops):
        return None
    return partial(jax.jit(twin_of(sketch, TABLE)), *map(jnp.asarray, arrays))
