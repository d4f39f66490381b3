from sweep.sketch import graph


@graph("f32", logits=(1, 128256, 50), neighbours=(4096, 8192, 16), experts=(2**19, 64, 8))
def top(g, rows, length, k):
    return g.TopK(g.input(g.many(rows, rows), length), [k])


@graph("f32", one_row=(1, 2**23), rows=(2**14, 2**10))
def sort(g, rows, length):
    length = g.many(length, 2 * length)
    return g.TopK(g.input(rows, length), [length])


@graph("f32 i32", few_bins=(256,), many_bins=(2**20,), most_bins=(2**22,))
def group_sums(g, bins):
    count, values = g.many(2**24, 2**25), {"bounds": (0, 9)}
    places = g.input(count, dtype="i64", bounds=(0, bins))
    return g.ScatterElements(
        g.input(bins, **values), places, g.input(count, **values), reduction="add"
    )


@graph("f32")
def embedding_sums(g):
    words, width, count = g.many(30000, 50000), g.pick(512, 768, 1024), g.many(2**15, 2**17)
    places = g.input(count, 1, dtype="i64", bounds=(0, words))
    return g.ScatterND(g.input(words, width), places, g.input(count, width), reduction="add")


@graph("f32", sparse=(2.0,), dense=(0.0,))
def non_zero(g, threshold):
    return g.NonZero(g.matrix()[0] > threshold)
