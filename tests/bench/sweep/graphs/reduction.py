from sweep.sketch import graph

WIDTHS = {"tiny": (3, 5, 10), "short": (49, 64, 197), "usual": (), "long": (32000, 50257, 128256)}


@graph("f16", **WIDTHS)
def softmax(g, *widths):
    return g.Softmax(g.matrix(*widths)[0])


@graph("f32", **WIDTHS)
def row_sum(g, *widths):
    return g.matrix(*widths)[0].sum(1)


@graph("f32", **WIDTHS)
def column_mean(g, *widths):
    return g.matrix(*widths)[0].mean(0)


@graph("f16", **WIDTHS)
def argmax(g, *widths):
    return g.ArgMax(g.matrix(*widths)[0], axis=1)


@graph("f32", softmax=("Softmax",), argmax=("ArgMax",), argmin=("ArgMin",))
def over_classes(g, op):
    classes, side = g.pick(19, 21, 150), g.pick(128, 129, 256)
    return g.apply(op, g.input(g.rows(classes, side, side), classes, side, side), axis=1)


@graph("f32", max=("ReduceMax",), norm=("ReduceL2",), log_sum_exp=("ReduceLogSumExp",))
def whole(g, op):
    return g.apply(op, g.input(g.rows(1)), [0])


@graph("f16 bf16 f32")
def layer_norm(g):
    x, _, width = g.matrix(96, 384, 768, 1000, 1600, 8192)
    return g.LayerNormalization(x, g.weight(width), g.weight(width))


@graph("f16 bf16")
def residual_rms_norm(g):
    x, rows, width = g.matrix()
    x = x + g.input(rows, width)
    wide = x.to("f32")
    return (wide / g.Sqrt((wide * wide).mean(1) + 1e-6)).to(g.dtype) * g.weight(width), x


@graph("f16", first=("first",), last=("last",))
def group_norm(g, layout):
    c, side = g.pick(128, 320, 640), g.pick(32, 64, 96)
    x = g.picture(layout, g.rows(c, side, side), c, side, side)
    y = g.GroupNormalization(x, g.weight(c), g.weight(c), num_groups=32)
    return g.restore(y * g.Sigmoid(y))


@graph("f32", first=("first",), last=("last",))
def batch_statistics(g, layout):
    c, side = g.pick(32, 64, 256), g.pick(28, 55, 56)
    x = g.picture(layout, g.rows(c, side, side), c, side, side)
    d = x - x.mean(0, 2, 3)
    return g.restore(d / g.Sqrt((d * d).mean(0, 2, 3) + 1e-5))


@graph("f16", first=("first",), last=("last",))
def squeeze_excite(g, layout):
    c, side = g.pick(96, 240, 672), g.pick(7, 14, 28)
    x = g.picture(layout, g.rows(c, side, side), c, side, side)
    return g.restore(x * g.Sigmoid(x.mean(2, 3)))


@graph("f16")
def cross_entropy(g):
    x, rows, width = g.matrix(*WIDTHS["long"])
    labels = g.input(rows, 1, dtype="i64", bounds=(0, width))
    return g.GatherElements(g.LogSoftmax(x.to("f32")), labels, axis=1)


@graph("f32")
def cosine(g):
    a, rows, width = g.matrix(128, 300, 384)
    b = g.input(rows, width)
    return (a * b).sum(1) / g.Sqrt((a * a).sum(1) * (b * b).sum(1))


@graph("f16")
def embedding_bag(g):
    width, bag, words = g.pick(64, 128), g.between(10, 80), g.many(10**5, 10**6)
    indices = g.input(g.rows(bag, width), bag, dtype="i64", bounds=(0, words))
    g.useful = g.inputs[0].shape[0] * bag * width
    return g.Gather(g.weight(words, width), indices).sum(1)


@graph("f32")
def n_body(g):
    n = g.many(6000, 10_000)
    x, g.useful = g.input(n, 3), 40 * n * n
    d = x.view(1, n, 3) - x.view(n, 1, 3)
    squares = (d * d).sum(2) + 0.01
    return (d * (g.input(1, n, 1, bounds=(0, 1)) / (squares * g.Sqrt(squares)))).sum(1)


@graph("f32")
def nearest_centre(g):
    n, centres, depth = g.many(100_000, 200_000), g.between(50, 200), g.pick(2, 3, 8)
    d, g.useful = g.input(n, 1, depth) - g.input(1, centres, depth), 4 * n * centres * depth
    return g.ArgMin((d * d).sum(2, keepdims=0), axis=1)


@graph("f32", rows=(1, 1000, 4096), columns=(0, 1000, 4096), short=(1, 16, 33), one=(0, 1))
def running_sum(g, axis, *widths):
    return g.CumSum(g.matrix(*widths)[0], axis)
