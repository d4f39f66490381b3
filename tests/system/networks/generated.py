"""A small language model with random weights, in the operators that onnxruntime-genai writes."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, SHARED_HEADS, DEPTH, WORDS = 64, 4, 2, 16, 96


def decoder():
    generator, nodes, weights = np.random.default_rng(0), [], []

    def given(array):
        weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(weights)}"))
        return weights[-1].name

    def op(kind, *operands, results=None, domain="", **attributes):
        names = results or [f"t{len(nodes)}"]
        nodes.append(helper.make_node(kind, operands, names, domain=domain, **attributes))
        return names if results else names[0]

    def own(kind, *operands, **attributes):
        return op(kind, *operands, domain="com.microsoft", **attributes)

    def codes(*shape):
        return given(generator.integers(0, 256, shape, "u1"))

    def scales(*shape):
        return given(generator.uniform(0.01, 0.05, shape).astype("f4"))

    def linear(x, columns):
        blocks = codes(columns, WIDTH // 32, 16), scales(columns, WIDTH // 32)
        return own("MatMulNBits", x, *blocks, K=WIDTH, N=columns, block_size=32)

    def norm(x, skip, name):
        results = [f"{name}.y", "", "", f"{name}.sum"]
        return own("SkipSimplifiedLayerNormalization", x, skip, gain, results=results)[::3]

    one, gain = given(np.int64([1])), given(generator.uniform(0.5, 2, WIDTH).astype("f4"))
    last = op("Cast", op("Sub", op("ReduceSum", "mask", one), one), to=TensorProto.INT32)
    total = op("Cast", op("Gather", op("Shape", "mask"), given(np.int64(1))), to=TensorProto.INT32)
    angles = np.outer(np.arange(64), 0.3 ** np.arange(DEPTH // 2)).astype("f4")

    x = own(
        "GatherBlockQuantized", codes(WORDS, WIDTH // 2), "ids", scales(WORDS, 2), block_size=32
    )
    y = linear(op("SimplifiedLayerNormalization", x, gain), (HEADS + 2 * SHARED_HEADS) * DEPTH)
    operands = y, "", "", "past.key", "past.value", last, total
    y, *_ = own(
        "GroupQueryAttention",
        *operands,
        given(np.cos(angles)),
        given(np.sin(angles)),
        results=["attended", "present.key", "present.value"],
        num_heads=HEADS,
        kv_num_heads=SHARED_HEADS,
        do_rotary=1,
    )
    y, x = norm(x, linear(y, WIDTH), "middle")
    y = linear(op("Mul", own("QuickGelu", linear(y, WIDTH), alpha=1.0), linear(y, WIDTH)), WIDTH)
    op("Identity", linear(norm(x, y, "last")[0], WORDS), results=["logits"])

    port, cache = helper.make_tensor_value_info, ["batch", SHARED_HEADS, "past", DEPTH]
    inputs = [port("ids", TensorProto.INT64, ["batch", "new"])]
    inputs += [port("mask", TensorProto.INT64, ["batch", "total"])]
    inputs += [port(f"past.{part}", TensorProto.FLOAT, cache) for part in ("key", "value")]
    outputs = map(helper.make_empty_tensor_value_info, ["logits", "present.key", "present.value"])
    graph = helper.make_graph(nodes, "decoder", inputs, list(outputs), weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
