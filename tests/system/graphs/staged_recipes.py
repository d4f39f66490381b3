"""Random graphs with control flow, and with sizes that depend on data."""

import numpy as np

from reference.values import moved

from .graph import tensor
from .growth import Growth, Unfit, require
from .recipes import WEIGHTS, binary, unary


def is_certain(value):
    return not value.unknown.any() and (value.low == value.high).all()


def small_count(g, least, most):
    """An i64 scalar: written out, an input, or one that the device must work out."""
    count = g.between(least, most)
    match g.between(0, 3):
        case 0:
            return g.Constant(value=tensor("i64", count))
        case 1:
            return g.input("i64", count)
    return g.ReduceSum(g.input("i64", g.generator.permutation(40) < count), keepdims=0)


def truth(g):
    if g.chance(0.3):
        return g.input("bool", g.chance(0.6))
    return g.Less(small_count(g, 0, 4), 3)


def grown(g, x, keeps_shape=False):
    """The result of a few recipes, of the type that x has."""
    y = x
    for _ in range(g.between(0, 2)):
        recipes = [unary, binary] if keeps_shape else list(WEIGHTS)
        first = len(g.ops)
        g.choose(g.choose([recipes, recipes, recipes, [if_, loop, computed_length]]))(g, y)
        y = g.ops[-1]["out"][0] if len(g.ops) > first else y
    require(not keeps_shape or g.shape(y) == g.shape(x))
    return y if g.dtype(y) == g.dtype(x) else g.Cast(y, to=g.dtype(x))


def trying(operator, *operands, **attributes):
    """The body was built for the first turn, and may not suit the others."""
    try:
        return operator(*operands, **attributes)
    except (ValueError, IndexError, AssertionError, ZeroDivisionError):
        raise Unfit from None


def if_(g, x):
    branches = {key: g.subgraph(lambda: [grown(g, x)]) for key in ("then_branch", "else_branch")}
    g.If(truth(g), **branches)


def loop(g, x):
    stacked, ends_itself = g.between(0, 2), g.chance(0.4)
    grows = bool(g.shape(x)) and not stacked and g.chance(0.4)

    def body(turn, holds, y):
        z = g.Concat(y, x, axis=0) if grows else grown(g, y, keeps_shape=True)
        rows = [g.choose([z, y, x, turn]) for _ in range(stacked)]
        return g.Less(turn, small_count(g, 0, 3)) if ends_itself else holds, z, *rows

    count = None if ends_itself and g.chance(0.5) else small_count(g, 0, 5)
    trying(g.loop, count, truth(g) if g.chance(0.3) else None, [x], body, stacked)


def scan(g, x):
    axis, rank = g.axis(x), len(g.shape(x))
    require(0 < g.shape(x)[axis] <= 40)
    row = moved(lambda data: data.take(0, axis), g.values[x])
    start = g.input(g.dtype(x), g.data(g.dtype(x), row.shape))

    def body(total, part):
        total = g.op(g.choose(["Add", "Max"]), total, grown(g, part, keeps_shape=True))
        return total, g.choose([total, part])

    options = g.options(
        scan_input_directions=[[1]],
        scan_output_directions=[[1]],
        scan_output_axes=[[g.between(-rank, rank - 1)]],
    )
    options |= {"body": g.subgraph(body, start, row), "scan_input_axes": [axis]}
    trying(g.Scan, start, x, num_scan_inputs=1, results=2, **options)


def computed_length(g, x):
    require(g.shape(x))
    length = g.Unsqueeze(small_count(g, 0, 9), [0])
    match g.between(0, 3):
        case 0:
            g.Slice(x, g.choose([[0], g.Neg(length)]), g.Add(length, 2), [g.axis(x)])
        case 1:
            g.Pad(x, g.Concat(length, [1], axis=0), None, [g.axis(x)])
        case 2:
            require(len(g.shape(x)) < 8)
            g.Expand(x, g.Concat(length, g.Shape(x), axis=0))
        case 3:
            g.Range(0, g.Squeeze(length), 1)


def choice(g, x):
    value = g.values[x]
    if g.chance(0.4):
        axis = g.choose([None, g.axis(x)])
        length = value.data.size if axis is None else value.shape[axis]
        mask = g.operand("bool", [g.between(length // 2, length)])
        g.Compress(x, mask, **({} if axis is None else {"axis": axis}))
        return
    require(is_certain(value))
    if g.chance(0.6):
        g.NonZero(x)
    else:
        require(value.data.size)
        g.Unique(x, results=g.between(1, 4), **g.options(axis=[g.axis(x)], sorted=[0]))


def suppress(g, _):
    batch, count = g.between(1, 2), g.length()
    boxes = g.input("f32", g.generator.integers(0, 12, (batch, count, 4)))
    scores = g.input("f32", g.generator.integers(0, 50, (batch, g.between(1, 3), count)))
    settings = g.between(0, 20), g.choose([None, 0.25, 0.5]), g.choose([None, 20.0])
    g.NonMaxSuppression(boxes, scores, *settings, **g.options(center_point_box=[1]))


STAGED = WEIGHTS | {if_: 30, loop: 40, scan: 30, computed_length: 20, choice: 30, suppress: 3}


@np.errstate(all="ignore")
def staged_case(seed, most_elements=4096):
    g = Growth(seed, most_elements)
    g.grow(list(STAGED), list(STAGED.values()))
    g.bind()
    return g.case()
