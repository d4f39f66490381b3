"""What random graphs are made of. Each recipe takes the growing graph and one of its tensors."""

import math

import numpy as np

from reference.values import FLOATS, INTEGERS, NUMPY, TYPES

from .composed_recipes import composed
from .graph import tensor
from .growth import Growth, require
from .ordering_recipes import fold, scatter_elements, scatter_slices, top, unpool
from .signal_recipes import dft, draw, stft
from .spatial_recipes import conv, conv_transpose, pool, resize

ALPHAS = [0.125, 0.5, 1.5]
PLAIN = (
    "Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh "
    "Acosh Atanh Sigmoid Floor Ceil Round Relu Softplus Softsign HardSwish Not IsNaN Identity "
    "Dropout Mish BitwiseNot Expm1 Log1p"
)
UNARY = {name: {} for name in PLAIN.split()}
UNARY |= {name: {"alpha": ALPHAS} for name in ("LeakyRelu", "Elu", "Celu", "Swish")}
UNARY |= {
    "ThresholdedRelu": {"alpha": ALPHAS},
    "Shrink": {"bias": ALPHAS, "lambd": ALPHAS},
    "Selu": {"alpha": ALPHAS, "gamma": ALPHAS},
    "HardSigmoid": {"alpha": ALPHAS, "beta": ALPHAS},
    "Gelu": {"approximate": ["none", "tanh"]},
    "IsInf": {"detect_negative": [0, 1], "detect_positive": [0, 1]},
}
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
BINARY = ["Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Xor", *COMPARISONS]
BINARY += ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
REDUCTIONS = [f"Reduce{name}" for name in REDUCTIONS]


def unary(g, x):
    operator = g.choose(list(UNARY))
    if operator in ("Sqrt", "Log", "Log1p", "Acosh") and g.chance(0.7):
        x = g.Add(g.Abs(x), 1)
    g.op(operator, x, **g.options(**UNARY[operator]))


def binary(g, x):
    g.op(g.choose(BINARY + BINARY[:3] * 4), *g.dice.sample([x, g.companion(x)], 2))


def other_pointwise(g, x):
    dtype = g.dtype(x)
    match g.between(0, 7):
        case 0:
            others = [g.companion(x, may_widen=False) for _ in range(g.between(0, 3))]
            g.op(g.choose(["Sum", "Mean", "Max", "Min"]), x, *others)
        case 1:
            g.Pow(
                x, g.choose([0, 1, 2, 3] + [0.5, -1, -2, 1.5, g.companion(x)] * (dtype in FLOATS))
            )
        case 2:
            g.Mod(x, g.companion(x), fmod=g.between(0, 1))
        case 3:
            g.BitShift(x, g.companion(x), direction=g.choose(["LEFT", "RIGHT"]))
        case 4:
            g.Clip(x, *(g.choose([None, g.number(dtype), g.operand(dtype, ())]) for _ in range(2)))
        case 5:
            g.PRelu(x, g.companion(x, may_widen=False))
        case 6:
            mask = g.op(g.choose(COMPARISONS), x, g.companion(x, may_widen=False))
            g.Where(mask, x, g.companion(x, may_widen=False))
        case 7:
            g.Where(g.operand("bool", g.narrowed(g.shape(x))), g.companion(x), x)


def cast(g, x):
    if g.chance(0.1):
        g.CastLike(x, g.choose(list(g.values)))
    else:
        g.Cast(x, to=g.choose(TYPES + ("f32", "f16") * 4))


def quantize(g, x):
    shape, options = [], {}
    if g.chance(0.6):
        options["axis"] = axis = g.axis(x)
        shape = [g.shape(x)[axis]]
        if g.chance(0.4):
            options["block_size"] = g.between(1, 4)
            shape = list(g.shape(x))
            shape[axis] = -(-shape[axis] // options["block_size"])
    real = g.dtype(x) if g.dtype(x) in FLOATS else g.choose(["f32", "f16"])
    level = g.choose(["u8", "i8", "u16", "i16"]) if g.dtype(x) in FLOATS else g.dtype(x)
    require(real != "f64")
    scale = g.given(np.asarray(g.generator.uniform(0.1, 1, shape)).astype(NUMPY[real]))
    zero = g.operand(level, shape) if g.chance(0.7) and level != "i32" else None
    if g.dtype(x) in FLOATS:
        x = g.QuantizeLinear(x, scale, zero, **options)
    if real != g.dtype(x) or g.chance(0.7):
        g.DequantizeLinear(x, scale, zero, **options)


def transpose(g, x):
    rank = len(g.shape(x))
    require(rank > 1)
    g.Transpose(x, **({"perm": g.dice.sample(range(rank), rank)} if g.chance(0.8) else {}))


def reshape(g, x):
    shape, left = [], math.prod(g.shape(x))
    for _ in range(g.between(0, 3)):
        shape.append(g.choose([n for n in range(1, 70) if left % n == 0]))
        left //= shape[-1]
    shape.insert(g.between(0, len(shape)), -1 if left and g.chance(0.4) else left)
    g.Reshape(x, shape, **({} if left else {"allowzero": 1}))


def regroup(g, x):
    shape = g.shape(x)
    match g.between(0, 2):
        case 0:
            g.Flatten(x, axis=g.between(-len(shape), len(shape)))
        case 1:
            ones = [g.spelt(a, len(shape)) for a, n in enumerate(shape) if n == 1 and g.chance(0.7)]
            g.Squeeze(x, ones or None)
        case 2:
            g.Unsqueeze(x, [g.between(-len(shape) - 1, len(shape))])


def blocks(g, x):
    shape, side = g.shape(x), g.choose([2, 2, 3])
    require(len(shape) == 4)
    if shape[1] % side**2 == 0:
        g.DepthToSpace(x, blocksize=side, **g.options(mode=["DCR", "CRD"]))
    else:
        require(shape[2] % side == shape[3] % side == 0)
        g.SpaceToDepth(x, blocksize=side)


def slice_(g, x):
    axes, columns = g.axes(x), []
    for axis in axes:
        length, step = g.shape(x)[axis], g.choose([1, 1, 1, 2, 3, -1, -2])
        low = g.choose([0, g.between(0, length // 2), -(2**63)])
        high = g.choose(
            [g.between(length // 2 + 1, length + 1), 2**63 - 1, -1 if length > 2 else 2]
        )
        columns.append((low, high, step) if step > 0 else (high, low if length > 2 else -9, step))
    starts, ends, steps = map(list, zip(*columns))
    result = g.Slice(x, starts, ends, axes, steps)
    require(g.with_empty_axes or 0 not in g.shape(result))


def split_or_concat(g, x):
    axis, shape = g.axis(x), list(g.shape(x))
    if g.chance(0.6):
        parts = [x]
        for _ in range(g.between(0, 3)):
            shape[axis] = g.choose([shape[axis], g.length(20)])
            parts.insert(g.between(0, len(parts)), g.operand(g.dtype(x), shape))
        g.Concat(*parts, axis=axis)
        return
    require(shape[axis] > 1)
    cut = g.between(1, shape[axis] - 1)
    how = ([[cut, shape[axis] - cut]], {}) if g.chance(0.5) else ([], {"num_outputs": 2})
    left, right = g.Split(x, *how[0], axis=axis, results=2, **how[1])
    if g.shape(left) == g.shape(right):
        g.Mul(left, right)


def repeat(g, x):
    shape = g.shape(x)
    if shape and g.chance(0.5):
        repeats = [g.choose([1, 1, 2, 3]) for _ in shape]
        require(math.prod(repeats) <= 12)
        g.Tile(x, repeats)
    else:
        g.Expand(x, [g.length(3), *(g.length(4) if n == 1 else g.choose([1, n]) for n in shape)])


def pad(g, x):
    axes, mode = g.axes(x)[:3], g.choose(["constant", "constant", "reflect", "edge", "wrap"])
    lengths = [g.shape(x)[axis] for axis in axes] * 2
    if mode == "constant":
        pads = [g.between(-(n // 3), 3) if g.chance(0.2) else g.between(0, 3) for n in lengths]
    else:
        require(all(g.shape(x)))
        pads = [g.between(0, min(n - (mode == "reflect"), 4)) for n in lengths]
    value = g.choose([None, g.number(g.dtype(x)), g.operand(g.dtype(x), ())])
    g.Pad(x, pads, value, axes, mode=mode)


def gather(g, x):
    axis, shape = g.axis(x), list(g.shape(x))
    length = shape[axis]
    require(length)
    operator = g.choose(["Gather", "Gather", "GatherElements"])
    if operator == "Gather":
        shape = [g.length(9) for _ in range(g.between(0, 2))]
    else:
        shape = [n if g.chance(0.8) else n // 2 + n % 2 for n in shape]
        shape[axis] = g.length(9)
    indices = np.asarray(g.generator.integers(-length, length, shape, g.choose(["i4", "i8"])))
    g.op(operator, x, g.given(indices), axis=axis)


def gather_slices(g, x):
    shape = g.shape(x)
    require(shape and all(shape))
    shared = g.between(0, len(shape) - 1)
    lengths = np.array(shape[shared : g.between(shared + 1, len(shape))])
    tuples = [*shape[:shared], *(g.length(9) for _ in range(g.between(0, 2))), len(lengths)]
    require(len(tuples) <= 8)
    g.GatherND(x, g.given(g.generator.integers(-lengths, lengths, tuples)), batch_dims=shared)


def mask(g, x):
    shape = g.shape(x)
    if len(shape) >= 2 and g.chance(0.5):
        g.Trilu(x, g.choose([None, g.between(-3, 3)]), **g.options(upper=[0, 1]))
        return
    edges = [sorted([g.between(0, n), g.between(0, n)]) if g.chance(0.6) else [0, n] for n in shape]
    window = {"starts": [e[0] for e in edges], "ends": [e[1] for e in edges]} if shape else {}
    g.Fill(x, g.number(g.dtype(x)), **window)


def from_shapes(g, x):
    dtype, shape = g.dtype(x), g.shape(x)
    require(shape)
    match g.between(0, 3):
        case 0:
            value = tensor(dtype, [g.number(dtype)])
            g.Add(x, g.ConstantOfShape(g.Shape(x, start=g.axis(x)), value=value))
        case 1:
            g.Mul(x, g.Cast(g.Range(0, g.Gather(g.Shape(x), -1), 1), to=dtype))
        case 2:
            g.Div(x, g.Cast(g.Size(x), to=dtype))
        case 3:
            require(all(shape))
            g.Sub(g.Reshape(g.Transpose(x), g.Shape(x)), g.Constant(value=tensor(dtype, 3)))


def reduce(g, x):
    axes = g.axes(x) if g.chance(0.85) else None
    options = g.options(keepdims=[0, 1], noop_with_empty_axes=[0, 0, 0, 1])
    result = g.op(g.choose(REDUCTIONS + REDUCTIONS[:3] * 2), x, axes, **options)
    if options.get("keepdims", 1) and g.chance(0.4):
        g.op(g.choose(["Sub", "Mul", "Div"]), x, result)


def along_axis(g, x):
    axis = g.axis(x)
    operator = g.choose(["Softmax", "Softmax", "LogSoftmax", "CumSum", "ArgMax", "ArgMin"])
    if operator == "CumSum":
        g.CumSum(x, axis, **g.options(exclusive=[0, 1], reverse=[0, 1]))
    elif operator.startswith("Arg"):
        require(g.shape(x)[axis])
        g.op(operator, x, axis=axis, **g.options(keepdims=[0, 1], select_last_index=[0, 1]))
    else:
        g.op(operator, x, axis=axis)


def normalize(g, x):
    dtype, shape, options = g.dtype(x), g.shape(x), g.options(epsilon=[0.125, 2.0**-10])
    kind = g.choose(["Layer", "Layer", "RMS", "Instance", "Group", "Batch"])
    if kind in ("Layer", "RMS"):
        options["axis"] = g.axis(x)
        shape = shape[options["axis"] :]
    else:
        require(len(shape) >= 3 and shape[1])
        shape = shape[1:2]
    operands = [g.operand(dtype, shape) for _ in range(1 if kind == "RMS" else 2)]
    if kind == "Layer" and g.chance(0.2):
        operands, options["results"] = operands[:1], 3 if dtype != "f64" else 1
    if kind == "Group":
        options["num_groups"] = g.choose([n for n in range(1, 9) if shape[0] % n == 0])
    if kind == "Batch":
        operands += [g.operand(dtype, shape), g.given(abs(g.data(dtype, shape)))]
    g.op(f"{kind}Normalization", x, *operands, **options)


def spelt_out_row(g, x):
    axes = [g.axis(x)]
    if g.chance(0.5):
        powers = g.Exp(g.Sub(x, g.ReduceMax(x, axes)))
        g.Div(powers, g.ReduceSum(powers, axes))
    else:
        centred = g.Sub(x, g.ReduceMean(x, axes))
        g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), axes), 1)))


def matmul(g, x):
    dtype, shape = g.dtype(x), g.shape(x)
    require(shape)
    on_left = g.chance(0.75)
    depth = shape[-1 if on_left or len(shape) == 1 else -2]
    for _ in range(g.choose([1, 1, 1, 1, 2, 3])):
        other = [depth, g.length(140)][:: 1 if on_left else -1]
        other = [depth] if g.chance(0.1) else g.narrowed(shape[:-2]) * g.chance(0.5) + other
        other = g.operand(dtype, other, max(depth, 1) ** -0.5)
        g.MatMul(*[x, other][:: 1 if on_left else -1])


def gemm(g, x):
    dtype = g.dtype(x)
    require(len(g.shape(x)) == 2)
    options = g.options(transA=[0, 1], transB=[0, 1])
    options |= g.options(alpha=ALPHAS, beta=ALPHAS) if dtype not in INTEGERS else {}
    (rows, depth), columns = g.shape(x)[:: -1 if options.get("transA") else 1], g.length(140)
    weights = g.operand(dtype, [depth, columns][:: -1 if options.get("transB") else 1], 0.3)
    addend = g.operand(dtype, g.narrowed([rows, columns])) if g.chance(0.7) else None
    g.Gemm(x, weights, addend, **options)


def attention(g, x):
    """Brings inputs of its own, unless x happens to suit."""
    dtype = g.dtype(x)
    require(dtype in FLOATS)
    if len(g.shape(x)) != 4 or not all(g.shape(x)):
        shape = [g.between(1, 2), g.between(1, 4), g.length(70) or 1, g.choose([4, 8, 32, 40, 64])]
        x = g.input(dtype, g.data(dtype, shape))
    (batch, heads, queries, depth), keys = g.shape(x), g.length(140) or 1
    shared = g.choose([heads, heads, 1])
    k = g.operand(dtype, [batch, shared, keys, depth], 0.5)
    v = g.operand(dtype, [batch, shared, keys, g.choose([depth, depth, 16])])
    bias = g.choose([None, None, dtype, "bool"])
    bias = bias and g.operand(bias, [*g.narrowed([batch, heads]), queries, keys])
    if g.chance(0.5):
        g.Attention(
            x, k, v, bias, **g.options(is_causal=[1], scale=[0.25], softcap=[0.0, 0.0, 2.0])
        )
        return
    scores = g.Mul(g.MatMul(x, g.Transpose(k, perm=[0, 1, 3, 2])), depth**-0.5)
    if bias:
        is_boolean = (bias["dtype"] if isinstance(bias, dict) else g.dtype(bias)) == "bool"
        scores = g.Where(bias, scores, -30) if is_boolean else g.Add(scores, bias)
    g.MatMul(g.Softmax(scores), v)


WEIGHTS = {
    unary: 12,
    binary: 14,
    other_pointwise: 7,
    cast: 5,
    quantize: 2,
    transpose: 6,
    reshape: 4,
    regroup: 3,
    blocks: 2,
    slice_: 4,
    split_or_concat: 4,
    repeat: 2,
    pad: 3,
    gather: 3,
    gather_slices: 1,
    scatter_elements: 1,
    scatter_slices: 1,
    top: 1,
    unpool: 1,
    fold: 1,
    dft: 1,
    stft: 1,
    draw: 2,
    mask: 2,
    from_shapes: 1,
    reduce: 8,
    along_axis: 5,
    normalize: 4,
    spelt_out_row: 1,
    matmul: 5,
    gemm: 3,
    attention: 2,
    conv: 7,
    conv_transpose: 2,
    pool: 5,
    resize: 4,
    composed: 6,
}


@np.errstate(all="ignore")
def random_case(seed, most_elements=2**18):
    """The same seed and limit always give the same case."""
    g = Growth(seed, most_elements)
    g.grow(list(WEIGHTS), list(WEIGHTS.values()))
    g.bind()
    return g.case()
