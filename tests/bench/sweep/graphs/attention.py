from sweep.sketch import graph


def attend(g, batch, heads, shared, queries, keys, depth, *mask, **attributes):
    g.useful = 4 * batch * heads * queries * keys * depth
    q = g.input(batch, heads, queries, depth)
    k, v = (g.input(batch, shared, keys, depth) for _ in "kv")
    return g.Attention(q, k, v, *(g.input(*shape) for shape in mask), **attributes)


@graph("f16", narrow=(32, 40), usual=(64,), odd=(72, 80), wide=(160, 256))
def plain(g, *depths):
    tokens = g.pick(577, 1024, 1500)
    return attend(g, g.many(4, 8), 16, 16, tokens, tokens, g.pick(*depths))


@graph("f16 bf16")
def causal(g):
    tokens = g.many(2048, 4096, 64)
    return attend(g, 2, 32, 8, tokens, tokens, 128, is_causal=1)


@graph("f16", long=(1, 1, 16_000, 32_768), batched=(16, 32, 1000, 2000))
def decode(g, least, most, shortest, longest):
    return attend(g, g.between(least, most), 32, 8, 1, g.many(shortest, longest), 128)


@graph("f16")
def cross(g):
    return attend(g, g.many(8, 16), 8, 8, 4096, 77, g.pick(40, 64))


@graph("f16")
def biased_windows(g):
    return attend(g, g.many(2000, 4000), 4, 4, 49, 49, 32, (1, 4, 49, 49))


@graph("f16 f32")
def spelt_out(g):
    batch, tokens = g.many(16, 32), g.pick(128, 197, 384, 512)
    q, k, v = (g.input(batch, tokens, 12, 64).turn(0, 2, 1, 3) for _ in "qkv")
    g.useful = 4 * batch * 12 * tokens**2 * 64
    scores = (q @ k.turn(0, 1, 3, 2)) * 0.125 + g.input(batch, 1, 1, tokens)
    return (g.Softmax(scores) @ v).turn(0, 2, 1, 3)
