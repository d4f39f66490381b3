from sweep.sketch import graph


@graph("f16 f32", even=(64,), odd=(1,))
def transpose(g, multiple):
    width = g.between(3000, 9000, multiple)
    return g.input(g.many(6000, 9000, multiple), width).turn(1, 0)


@graph("f16", heads=(0, 2, 1, 3), to_last=(0, 2, 3, 1), to_first=(0, 3, 1, 2), back=(3, 2, 1, 0))
def permute(g, *order):
    shape = g.pick(96, 197, 256), g.pick(12, 28, 32), g.pick(56, 64, 80)
    return g.input(g.rows(*shape), *shape).turn(*order)


@graph("f16", channels=(1,), columns=(2,))
def concat(g, axis):
    a, b = g.pick(64, 96, 160), g.pick(49, 196, 784)
    return g.Relu(g.Concat(*(g.input(n, a, b) for n in [g.rows(3, a, b)] * 3), axis=axis))


@graph("f32", constant=("constant",), reflect=("reflect",), edge=("edge",))
def pad(g, mode):
    side, by = g.pick(128, 224, 255), g.pick(1, 3, 4)
    return g.Pad(g.input(g.rows(32, side, side), 32, side, side), [0, 0, by, by] * 2, mode=mode)


@graph("f16")
def strided_slices(g):
    side = g.pick(320, 512, 640)
    x = g.input(g.rows(3, side, side), 3, side, side)
    corners = [x.cut(2, i, side, 2).cut(3, j, side, 2) for i in (0, 1) for j in (0, 1)]
    return g.Concat(*corners, axis=1)


@graph("f16")
def pixel_shuffle(g):
    block, side = g.pick(2, 3, 4), g.pick(64, 90, 128)
    c = 16 * block**2
    return g.DepthToSpace(
        g.input(g.rows(c, side, side), c, side, side), blocksize=block, mode="CRD"
    )


@graph("f16")
def shifted_windows(g):
    c = g.pick(96, 128, 192)
    x = g.input(g.rows(56, 56, c), 56, 56, c)
    for axis in (1, 2):
        x = g.Concat(x.cut(axis, 3, 56), x.cut(axis, 0, 3), axis=axis)
    return x.view(-1, 8, 7, 8, 7, c).turn(0, 1, 3, 2, 4, 5)


@graph("f16 bf16")
def rotary(g):
    tokens, depth = g.between(500, 2048), g.pick(64, 128)
    x = g.input(g.rows(tokens, 32, depth), tokens, 32, depth).turn(0, 2, 1, 3)
    turned = g.Concat(g.Neg(x.cut(3, depth // 2, depth)), x.cut(3, 0, depth // 2), axis=3)
    return x * g.input(tokens, depth) + turned * g.input(tokens, depth)


@graph("f16", wide=(768, 1024, 4096), narrow=(16, 32, 50))
def embedding(g, *widths):
    width, words = g.pick(*widths), g.many(30_000, 50_000)
    return g.Gather(g.weight(words, width), g.input(g.rows(width), dtype="i64", bounds=(0, words)))


@graph("f32")
def gather_columns(g):
    x, _, width = g.matrix()
    return g.Gather(x, g.input(width // 2, dtype="i64", bounds=(0, width)), axis=1)


@graph("f32")
def gather_elements(g):
    x, rows, width = g.matrix()
    return g.GatherElements(x, g.input(rows, 256, dtype="i64", bounds=(0, width)), axis=1)


@graph("f32 f64")
def stencil(g):
    rows, width = g.many(4000, 8000) + 2, g.between(4000, 8000)
    x = g.input(rows, width)

    def at(i, j):
        return x.cut(0, i, rows - 2 + i).cut(1, j, width - 2 + j)

    return at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - at(1, 1) * 4


@graph("f32")
def triangle(g):
    side = g.between(500, 2000)
    return g.Trilu(g.input(g.rows(side, side), side, side), upper=0)
