from sweep.sketch import graph


def multiply(g, m, k, n, *batch):
    a, b = g.input(*batch, m, k), g.input(*batch, k, n, scale=k**-0.5)
    g.useful = 2 * m * k * n * (batch[0] if batch else 1)
    return a @ b


def linear(g, x, rows, k, n):
    g.useful += 2 * rows * k * n
    return g.Gemm(x, g.weight(n, k, fan=k), g.weight(n), transB=1)


@graph("f16 bf16 f32", even=(256,), odd=(1,))
def square(g, multiple):
    return multiply(
        g, g.many(2048, 5000, multiple), *(g.between(2048, 5000, multiple) for _ in "kn")
    )


@graph("f64")
def double(g):
    return multiply(g, g.many(1000, 3000), g.between(1000, 3000), g.between(1000, 3000))


@graph("f16 f32", thin=(3, 4, 10), narrow=(32, 48, 64))
def tall(g, *widths):
    k = g.pick(*widths)
    return multiply(g, g.rows(k), k, g.pick(*widths))


@graph("f16 f32", few=(3, 6, 8), some=(64, 100, 128))
def gram(g, *widths):
    x, rows, width = g.matrix(*widths)
    g.useful = 2 * rows * width**2
    return x.turn(1, 0) @ g.input(rows, width, scale=rows**-0.5)


@graph("f16 f32", tiny=(2, 3, 4), small=(8, 12, 16), medium=(49, 64, 100))
def batched(g, *sides):
    side = g.pick(*sides)
    return multiply(g, side, side, side, g.rows(2, side, side))


@graph("f16", one=(1, 1), few=(2, 8), some=(16, 64), many=(1000, 8000))
def tokens(g, least, most):
    rows, k, n = g.between(least, most), g.pick(2048, 4096), g.many(8192, 14336, 256)
    return g.Gelu(linear(g, g.input(rows, k), rows, k, n))


@graph("f32", right=(False,), left=(True,))
def vector(g, on_left):
    x, rows, width = g.matrix(4096, 5001, 10_000)
    return g.input(rows) @ x if on_left else x @ g.input(width)


@graph("f16")
def odd_vocabulary(g):
    rows = g.many(500, 2000)
    return linear(g, g.input(rows, 768), rows, 768, g.pick(30522, 50257))


@graph("f16")
def last_token(g):
    batch, length, k, n = g.between(2, 16), g.many(256, 1024) + 1, 1024, 8192
    g.useful = 2 * batch * k * n
    return (g.input(batch, length, k) @ g.weight(k, n, fan=k)).cut(1, length - 1, length)


@graph("bf16")
def gated_block(g):
    rows, k = g.many(1000, 4000), g.pick(1024, 2048)
    x = g.input(rows, k)
    gate = linear(g, x, rows, k, 3 * k)
    return x + linear(g, gate * g.Sigmoid(gate) * linear(g, x, rows, k, 3 * k), rows, 3 * k, k)


@graph("f16")
def low_rank(g):
    x, rows, k = g.matrix(2048, 4096)
    rank = g.pick(4, 8, 16)
    return x + linear(g, linear(g, x, rows, k, rank), rows, rank, k)


@graph("f16")
def lstm_cell(g):
    rows, k = g.between(32, 256), g.pick(512, 650, 1024)
    gates = linear(g, g.input(rows, k), rows, k, 4 * k) + linear(
        g, g.input(rows, k), rows, k, 4 * k
    )
    i, f, u, o = (gates.cut(1, j * k, (j + 1) * k) for j in range(4))
    cell = g.Sigmoid(f) * g.input(rows, k) + g.Sigmoid(i) * g.Tanh(u)
    return g.Sigmoid(o) * g.Tanh(cell), cell


@graph("f32")
def distances(g):
    m, n, k = g.many(3000, 8000), g.between(3000, 8000), g.pick(50, 128, 300)
    a, b, g.useful = g.input(m, k), g.input(n, k), 2 * m * n * k
    return g.Sqrt((a * a).sum(1) + (b * b).sum(1).turn(1, 0) - (a @ b.turn(1, 0)) * 2)
