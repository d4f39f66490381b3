"""The operators that the importer composes, and a model's own functions, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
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

# The operator, with a dot if ONNX's domain has it; its operands; its attributes; and as digits the
# results to compare.
CASES = [
    (".QLinearMatMul", [*quantised(5, 16), SMALL, scales(8), np.zeros(8, "i1"), *WIDE], {}),
    (
        ".QLinearConv",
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
# These are planned by every run of the tests, but cost too many builds to be computed by each.
RARER_CASES = [
    (
        "MatMulNBits",
        [real(3, 40), levels(8, 3, 8), scales(8, 3), real(8, 3) + 8],
        BLOCKS,
    ),
    (
        "MatMulNBits",
        [real(3, 48), levels(8, 3, 8), scales(24), None, np.arange(48, dtype="i4") % 3],
        BLOCKS | {"K": 48},
    ),
    ("MatMulBnb4", [real(2, 3, 40), levels(160), scales(20)], BLOCKS | {"quant_type": 1}),
    (
        "MatMulBnb4",
        [real(3, 7), levels(25), scales(4)],
        {"K": 7, "N": 7, "block_size": 16, "quant_type": 0},
    ),
    (
        "QLinearConv",
        [*quantised(1, 5, 4, 2), *quantised(3, 2, 3, 3), *WIDE],
        {"channels_last": 1},
    ),
    ("NhwcMaxPool", [levels(1, 5, 4, 3)], {"kernel_shape": [3, 2]}),
    (
        "QEmbedLayerNormalization",
        [
            *(IDS, MASK, levels(7, 16), levels(9, 16), levels(2, 16), levels(16), levels(16), MASK),
            *(scales() for _ in range(5)),
            *(levels() for _ in range(5)),
        ],
        {},
        "01",
    ),
    ("Trilu", [X, np.int64(1)], {"upper": 0}),
    ("GridSample", [real(1, 2, 3, 4), real(1, 2, 2, 2)], {"padding_mode": "border"}),
    (
        "GridSample",
        [real(1, 2, 3, 4), real(1, 4, 4, 2)],
        {"padding_mode": "border", "mode": "cubic"},
    ),
    (
        "CausalConvWithState",
        [X, real(5, 1, 3), real(5), real(2, 5, 2)],
        {"activation": "silu"},
        "01",
    ),
    (".Affine", [X], {"alpha": 2.0, "beta": 0.5}, "0", 9),
    (".Scale", [X], {"scale": 2.0}, "0", 9),
    (".ImageScaler", [real(1, 2, 3, 4)], {"scale": 2.0, "bias": [0.5, -1.0]}, "0", 9),
    (".ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}, "0", 9),
    (".ParametricSoftplus", [X], {"alpha": 2.0, "beta": 0.5}, "0", 9),
    (".DynamicSlice", [X, np.int64([1]), np.int64([-2]), np.int64([2])], {}, "0", 9),
    (".Crop", [real(1, 2, 7, 9)], {"border": [1, 2, 3, 0]}, "0", 9),
    (".Crop", [real(1, 2, 7, 9)], {"border": [1, 2, 0, 0], "scale": [3, 4]}, "0", 9),
]


def model_of(operator, operands, attributes, wanted="0", opset=21):
    """The first operand is an input, and the others are weights."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    results = [f"y{i}" * (str(i) in wanted) for i in range(int(wanted[-1]) + 1)]
    domain, operator = ("", operator[1:]) if operator[0] == "." else ("com.microsoft", operator)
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
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def compare(connection, model, inputs, tolerance=1e-5):
    model, session = connection.load(model), runtime_session(model)
    inputs = {port.name: np.asarray(inputs[port.name]) for port in model.inputs}
    for actual, expected in zip(model.run(inputs).values(), session.run(None, inputs), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_allclose(actual * 1.0, expected, 1e-4, 1 if actual.dtype == "u1" else tolerance)


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "case",
    CASES + [pytest.param(case, marks=pytest.mark.lengthy) for case in RARER_CASES],
    ids=lambda case: case[0],
)
def test_a_composition_agrees_with_onnx_runtime(connection, case):
    compare(connection, model_of(*case), {"x0": case[1][0]})


@pytest.mark.lengthy
@pytest.mark.parametrize("each", [(2,), (2, 12)])
def test_a_quantised_lstm_follows_onnx_runtime_but_for_its_rounding(connection, each):
    weights = levels(2, 16, 12) % 64, levels(2, 3, 12) % 64, real(2, 24)
    zeros = np.full(each, 30, "u1")
    operands = X, *weights, *[None] * 4, scales(*each), zeros, scales(*each), zeros + 3
    attributes = {"hidden_size": 3, "direction": "bidirectional"}
    model = model_of("DynamicQuantizeLSTM", operands, attributes, "012")
    compare(connection, model, {"x0": X}, tolerance=0.01)


@pytest.mark.lengthy
@pytest.mark.parametrize(("rows", "counts"), [(3, [2, 1, 1, 1]), (5, [7, 1, 1, 1, 1, 4])])
def test_a_sliding_cache_drops_what_onnx_runtime_does(connection, rows, counts):
    """Rows that hold no position may hold anything."""
    past, total = [np.zeros((1, 2, rows, 16), "f4")] * 2, 0
    attributes = GROUPS | {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    rotations = tables(20, 8)
    for count in counts:
        x, total = real(1, count, 128), total + count
        operands = x, None, None, *past, np.int32([total - 1]), np.int32(total), *rotations
        model = model_of("GroupQueryAttention", operands, attributes, "012")
        y, *past = connection.load(model)(x).values()
        expected, *caches = runtime_session(model).run(None, {"x0": x})
        held = total if total <= rows else rows - (rows - total) % (rows - 2)
        assert_allclose(y, expected, 1e-4, 1e-5)
        assert_allclose(np.array(past)[..., :held, :], np.array(caches)[..., :held, :], 1e-4, 1e-5)


@pytest.mark.lengthy
def test_queries_and_keys_may_be_normed(connection):
    """ONNX Runtime cannot do that on a CPU, so it is given them normed."""
    q, k, v, gains = real(1, 3, 64), real(1, 3, 32), real(1, 3, 32), real(2, 16)
    rest = v, None, None, np.int32([2]), np.int32(3), *tables(3, 8)
    attributes = GROUPS | {"do_rotary": 1}
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}

    def normed(x, gain, epsilon):
        heads = x.reshape(-1, 16)
        return (heads / np.sqrt(np.mean(heads**2, 1, keepdims=True) + epsilon) * gain).reshape(
            x.shape
        )

    ours = model_of(
        "GroupQueryAttention", [q, k, *rest, *[None] * 5, *gains], attributes | epsilons, "012"
    )
    theirs = model_of(
        "GroupQueryAttention", [q, normed(k, gains[1], 0.25), *rest], attributes, "012"
    )
    expected = runtime_session(theirs).run(None, {"x0": normed(q, gains[0], 0.5)})
    assert_allclose(connection.load(ours)(q)["y0"], expected[0], 1e-4, 1e-5)


@pytest.mark.lengthy
@pytest.mark.parametrize(("both_ways", "near"), [(1, 8), (0, 16)])
def test_t5s_buckets_begin_where_they_should(connection, both_ways, near):
    """At 32 and 64 the last bit of a logarithm decides. ONNX Runtime has this only for CUDA."""
    table, length = np.arange(64, dtype="f4").reshape(2, 32), np.int64(150)
    attributes = {"max_distance": 128, "is_bidirectional": both_ways}
    model = model_of("RelativePositionBias", [table.reshape(32, 2), length, length], attributes)
    ahead = np.arange(length) - np.arange(length)[:, None]
    starts = [*range(1, near), *np.ceil(np.geomspace(near, 128, near + 1)[:-1] - 1e-9)]
    buckets = np.digitize(abs(ahead) if both_ways else -ahead, starts) + both_ways * 16 * (
        ahead > 0
    )
    assert_allclose(connection.load(model)(table.reshape(32, 2)), table[None, :, buckets])


def test_packed_embeddings_may_be_a_view_of_other_weights(connection):
    operands = levels(7, 2, 8), IDS, scales(7, 2)
    model = onnx.load_from_string(model_of("GatherBlockQuantized", operands, {"block_size": 16}))
    model.graph.node[0].input[0] = "rows"
    model.graph.node.insert(0, helper.make_node("Reshape", ["x0", "shape"], ["rows"]))
    model.graph.initializer.append(numpy_helper.from_array(np.int64([7, 16]), "shape"))
    compare(connection, model.SerializeToString(), {})


def test_every_composition_is_planned(connection):
    for case in CASES + RARER_CASES:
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
