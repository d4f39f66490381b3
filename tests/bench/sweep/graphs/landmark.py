"""The sizes at which cuBLAS and FlashAttention are usually shown. No seed changes them."""

from sweep.graphs.attention import attend
from sweep.graphs.product import linear, multiply
from sweep.sketch import graph


@graph("f16 bf16")
def square(g):
    return multiply(g, g.many(8192, 8192), 8192, 8192)


@graph("bf16")
def linear_gelu(g):
    rows = g.many(4096, 4096)
    return g.Gelu(linear(g, g.input(rows, 4096), rows, 4096, 4096))


@graph("f16")
def causal(g):
    tokens = g.many(4096, 4096)
    return attend(g, 2, 32, 32, tokens, tokens, 128, is_causal=1)


@graph("f16")
def one_query(g):
    return attend(g, 1, 32, 8, 1, g.many(32_768, 32_768), 128)
