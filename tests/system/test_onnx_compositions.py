"""The operators that the importer composes, and a model's own functions, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper, parser

import gpufuse
from networks import runtime_session

generator = np.random.default_rng(0)


def real(*shape):
    return generator.standard_normal(shape, "f4") * 0.5


def levels(*shape, dtype="u1"):
    return np.asarray(generator.integers(0, 256, shape)).astype(dtype)


def scales(*shape):
    return np.asarray(generator.uniform(0.01, 0.02, shape), "f4")


def quantised(*shape, dtype="u1"):
    return levels(*shape, dtype=dtype), scales(), levels(dtype=dtype)


def tables(rows, pairs):
    angles = real(rows, pairs) * 4
    return np.cos(angles), np.sin(angles)


X, MASK = real(2, 5, 16), np.int32([[1, 1, 1, 0, 0], [1] * 5])
OUT, WIDE = (np.float32(0.03), np.uint8(120)), (np.float32(0.2), np.uint8(120))
SMALL = (levels(16, 8) % 128 - 64).astype("i1")  # which no CPU's instructions saturate with
HEADS = {"num_heads": 2}
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
IDS = np.int32([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5]])
PAST = real(2, 2, 9, 8) * (np.arange(9)[:, None] < np.reshape([2, 5], (2, 1, 1, 1)))
BLOCKS = {"K": 40, "N": 8, "block_size": 16}

# The operator, its operands, its attributes, and as digits the results to compare.
CASES = [
    ("QLinearMatMul", [*quantised(5, 16), SMALL, scales(8), np.zeros(8, "i1"), *WIDE], {}),
    (
        "QLinearConv",
        [
            *quantised(1, 2, 5, 5),
            levels(3, 2, 3, 3),
            scales(3),
            np.full(3, 130, "u1"),
            *WIDE,
            np.int32([900, -5, 70]),
        ],
        {"pads": [1] * 4},
    ),
    (
        "QGemm",
        [*quantised(5, 16), *quantised(8, 16), np.arange(8, dtype="i4"), *WIDE],
        {"transB": 1},
    ),
    ("DynamicQuantizeMatMul", [X, SMALL, scales(8), None, real(8)], {}),
    (
        "MatMulIntegerToFloat",
        [levels(5, 16), levels(16, 8), scales(), scales(8), levels(), levels(8), real(8)],
        {},
    ),
    (
        "MatMulNBits",
        [real(2, 3, 40), levels(8, 3, 8), scales(24), levels(16), None, real(8)],
        BLOCKS,
    ),
    ("MatMulNBits", [real(1, 40), levels(8, 3, 8), scales(8, 3)], BLOCKS),
    ("MatMulNBits", [real(3, 40), levels(8, 3, 16), scales(8, 3)], BLOCKS | {"bits": 8}),
    ("GatherBlockQuantized", [levels(7, 16), IDS, scales(7, 2)], {"block_size": 16}),
    (
        "GatherBlockQuantized",
        [
            levels(7, 32, dtype=ml_dtypes.int4),
            IDS,
            scales(7, 2),
            levels(7, 2, dtype=ml_dtypes.int4),
        ],
        {"block_size": 16},
    ),
    ("QLinearAdd", [*quantised(5, 16), *quantised(16), *OUT], {}),
    (
        "QLinearSoftmax",
        [*quantised(2, 3, 4), np.float32(1 / 256), np.uint8(0)],
        {"opset": 11, "axis": 1},
    ),
    ("QLinearConcat", [*OUT, *quantised(2, 3), *quantised(2, 4)], {"axis": 1}),
    (
        "QLinearAveragePool",
        [*quantised(1, 4, 4, 3), *OUT],
        {"kernel_shape": [2, 2], "channels_last": 1},
    ),
    ("FastGelu", [X, real(16)], {}),
    ("FusedMatMul", [real(3, 2, 4), real(2, 5, 4)], {"transBatchA": 1, "transB": 1, "alpha": 0.5}),
    ("FusedGemm", [real(3, 4), real(4, 5)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    (
        "FusedConv",
        [real(1, 2, 4, 4), real(3, 2, 1, 1)],
        {"activation": "Clip", "activation_params": [0.0, 0.2]},
    ),
    ("SkipSimplifiedLayerNormalization", [X, real(2, 5, 16), real(16)], {}, "03"),
    (
        "EmbedLayerNormalization",
        [IDS, MASK, real(7, 16), real(9, 16), real(2, 16), real(16), real(16), MASK],
        {},
        "012",
    ),
    ("Attention", [X, real(16, 48), real(48), np.int32([3, 5])], HEADS),
    (
        "Attention",
        [X, real(16, 48), real(48), None, real(2, 2, 2, 3, 8)],
        HEADS | {"unidirectional": 1},
        "01",
    ),
    (
        "MultiHeadAttention",
        [X, real(2, 5, 16), real(2, 5, 16), real(48), MASK, real(1, 2, 5, 5)],
        HEADS,
    ),
    ("MultiHeadAttention", [X, real(2, 2, 3, 8), real(2, 2, 3, 8), real(48)], HEADS),
    ("RotaryEmbedding", [X, np.int64([2]), *tables(9, 4)], {}),
    (
        "GroupQueryAttention",
        [
            real(1, 3, 128),
            None,
            None,
            real(1, 2, 4, 16),
            real(1, 2, 4, 16),
            np.int32([6]),
            np.int32(7),
            *tables(9, 8),
        ],
        GROUPS | {"do_rotary": 1, "local_window_size": 3},
        "012",
    ),
    (
        "GroupQueryAttention",
        [
            real(2, 1, 32),
            real(2, 1, 16),
            real(2, 1, 16),
            PAST,
            -PAST,
            np.int32([2, 5]),
            np.int32(6),
        ],
        GROUPS,
        "012",
    ),
]


def model_of(operator, operands, attributes, wanted="0"):
    """The first operand is an input, and the others are weights."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    results = [f"y{i}" * (str(i) in wanted) for i in range(int(wanted[-1]) + 1)]
    domain = "" if operator in ("QLinearMatMul", "QLinearConv") else "com.microsoft"
    first, *rest = (numpy_helper.from_array(np.asarray(x), n) for x, n in zip(operands, names) if n)
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info("x0", first.data_type, first.dims)],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        rest,
    )
    if operator == "GatherBlockQuantized":
        graph.initializer.append(first)
        graph.ClearField("input")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def compare(connection, model, inputs):
    model, session = connection.load(model), runtime_session(model)
    inputs = {port.name: np.asarray(inputs[port.name]) for port in model.inputs}
    for actual, expected in zip(model.run(inputs).values(), session.run(None, inputs), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_allclose(actual * 1.0, expected, 1e-4, 1 if actual.dtype == "u1" else 1e-5)


@pytest.mark.unsanitized
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_composition_agrees_with_onnx_runtime(connection, case):
    compare(connection, model_of(*case), {"x0": case[1][0]})


def test_every_composition_is_planned(connection):
    for case in CASES:
        model = connection.load(model_of(*case))
        assert model.output_shapes({port.name: case[1][0] for port in model.inputs})


@pytest.mark.parametrize(
    ("case", "text"),
    [
        (("BiasGelu", [X], {}), "BiasGelu without operand 1"),
        (("BiasGelu", [X, X, X], {}), "BiasGelu with operand 2"),
        (("BiasGelu", [X, X], {"strength": 2}), "attribute strength of BiasGelu"),
        (("Attention", [X, X, X], {"do_rotary": 1}), "attribute do_rotary of Attention"),
        (("SkipLayerNormalization", [X, X, X], {}, "01"), "result 1 of SkipLayerNormalization"),
    ],
)
def test_what_a_composition_lacks_is_named(connection, case, text):
    with pytest.raises(gpufuse.Error, match=text):
        connection.load(model_of(*case))


def with_functions(body, functions):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    text = "".join(f'<domain: "own", opset_import: ["": 18, "own": 1]> {f}' for f in functions)
    model = parser.parse_model(
        f"{header} m (float[2, 5, 16] x) => (float[2, 5, 16] y) {{ {body} }} {text}"
    )
    return model.SerializeToString()


def test_functions_are_inlined(connection):
    leak = "Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
    twice = """Twice <s> (x, low) => (y, t) {
        t = own.Leak <slope: float = @s> (x)  u = Clip(t, low)  y = Add(u, t) }"""
    body = """low = Constant <value_float = -0.1> ()
        t, u = own.Twice <s = 0.5> (x, low)  v = own.Leak(u)
        w, z = own.Twice <s = 2.0> (v)  y = Sub(t, w)"""
    compare(connection, with_functions(body, [leak, twice]), {"x": X})


def test_functions_without_end_meet_a_limit(connection):
    with pytest.raises(gpufuse.Error, match="nest beyond 32 levels"):
        connection.load(with_functions("y = own.F(x)", ["F (x) => (y) { y = own.F(x) }"]))


def test_a_silent_bin_has_the_phase_zero(connection):
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        m (float[1, 4, 1] x) => (float[1, 4] y) <int64 first = {0}, int64 second = {1}> {
            s = DFT(x)  re = Gather <axis = 2> (s, first)  im = Gather <axis = 2> (s, second)
            q = Div(im, re)  y = Atan(q) }""")
    assert_allclose(connection.load(model.SerializeToString())(np.ones((1, 4, 1), "f4")), 0)
