"""Subgraphs and computed sizes as ONNX has them, on the device and in the reference."""

import json

import numpy as np
import pytest
from onnx import numpy_helper, parser
from safetensors.numpy import load_file

import gpufuse
import reference
from networks import runtime_session

# Both branches have a "w" and a "t" of their own. The If comes before what it captures, and only
# the Loop inside it reads "bias".
NESTED = """(float[n, 8] x, int64 turns) => (float[n, 8] y, float[?] sums) {
    y, sums = If (positive) <
        then_branch = a () => (float[n, 8] t, float[?] s) <float[8] w = {1, 2, 3, 4, 5, 6, 7, 8}> {
            t, s = Loop (turns, "", shifted) <
                body = b (int64 i, bool on, float[n, 8] h) => (bool more, float[n, 8] g, float m) {
                    more = Identity(on)
                    p = Mul(h, w) q = Add(p, bias) g = Sin(q) m = ReduceMax <keepdims = 0> (g)
                }>
        },
        else_branch = c () => (float[n, 8] t, float[?] s) <float[8] w = {8, 7, 6, 5, 4, 3, 2, 1}> {
            t = Mul(x, w) s = Identity(w)
        }>
    shifted = Neg(x)
    least = ReduceMin <keepdims = 0> (x) zero = Constant <value = float {0}> ()
    positive = Greater(least, zero)
}"""

SCAN = """(float[n, 8] x, int64 turns) => (float[8] last, float[8, n] sums) {
    last, sums = Scan (bias, x) <
        num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[8] total, float[8] row) => (float[8] next, float[8] out) {
            next = Add(total, row) out = Mul(next, row)
        }>
}"""

# As a voice stretches each sound by the duration that it has predicted.
DURATIONS = """(float[n, 8] x, int64 turns) => (float[?, 8] frames) {
    axes = Constant <value = int64[1] {1}> () first = Constant <value = int64 {0}> ()
    zero = Constant <value = float {0}> () one = Constant <value = float {1}> ()
    e = Abs(x) mean = ReduceMax <axes = [1], keepdims = 0> (e) lengths = Ceil(mean)
    ends = CumSum(lengths, first) starts = Sub(ends, lengths)
    total = ReduceMax <keepdims = 0> (ends)
    whole = Cast <to = 7> (total) real = Cast <to = 1> (whole)
    times = Range(zero, real, one) column = Unsqueeze(times, axes)
    early = Less(column, ends) late = GreaterOrEqual(column, starts) within = And(early, late)
    path = Cast <to = 1> (within) frames = MatMul(path, x)
}"""

# As PyTorch exports repeat_interleave: pieces of unequal lengths go through two sequences.
REPEATS = """(float[n, 8] x, int64 turns) => (float[?, 8] y) {
    size = Constant <value = int64 {10}> ()
    pieces = SplitToSequence(x, size) count = SequenceLength(pieces)
    none = SequenceEmpty <dtype = 1> ()
    all = Loop (count, "", none) <
        body = b (int64 i, bool on, seq(float[?, 8]) so_far) => (bool more, seq(float[?, 8]) next) {
            more = Identity(on) piece = SequenceAt(pieces, i)
            twice = Concat <axis = 0> (piece, piece) next = SequenceInsert(so_far, twice)
        }>
    y = ConcatFromSequence <axis = 0> (all)
}"""

STACKED = """(float[n, 8] x, int64 turns) => (float[8, 3] y) {
    last = Constant <value = int64 {-1}> () lengths = Constant <value = int64[2] {1, 7}> ()
    rows = SplitToSequence <keepdims = 0> (x) a = SequenceAt(rows, last) b = SequenceAt(rows, turns)
    parts = SplitToSequence (bias, lengths) tail = SequenceAt(parts, last)
    sum = ReduceSum(tail) c = Add(a, sum)
    two = SequenceConstruct(a, b) three = SequenceInsert(two, c)
    y = ConcatFromSequence <axis = -1, new_axis = 1> (three)
}"""

MODELS = {
    "nested": (NESTED, 11),
    "scan": (SCAN, 9),
    "voice": (DURATIONS, 17),
    "repeats": (REPEATS, 13),
    "stacked": (STACKED, 13),
}


@pytest.mark.parametrize(("text", "opset"), MODELS.values(), ids=MODELS)
def test_a_model_agrees_with_onnx_runtime(connection, ctl, tmp_path, text, opset):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.arange(8, dtype="f4"), "bias"))
    source, saved = tmp_path / "model.onnx", tmp_path / "model.json"
    source.write_bytes(model.SerializeToString())
    ctl("import", source, "-o", saved)
    weights = saved.with_suffix(".json.safetensors")
    constants = load_file(weights) if weights.exists() else {}
    loaded, session = connection.load(saved), runtime_session(source)
    for rows, low in (21, 0.1), (23, -2), (27, 0.1):
        x = np.random.default_rng(rows).uniform(low, 3, (rows, 8)).astype("f4")
        inputs = {"x": x, "turns": np.array(2)}
        values = reference.evaluate(json.loads(saved.read_text()), inputs | constants)
        results = loaded.run(inputs)
        for name, expected in zip(results, session.run(None, inputs), strict=True):
            np.testing.assert_allclose(results[name], expected, 1e-4, 1e-4, strict=True)
            np.testing.assert_allclose(values[name].data, expected, 1e-4, 1e-4)


def parsed(text):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
    return model.SerializeToString()


MERGED = """(float[n] x, float[n] past, float[n] gain, bool has_past) => (float[n] y) {
    y = If (has_past) <
        then_branch = a () => (float[n] t) { t = Add(x, past) },
        else_branch = b () => (float[n] t) { t = Mul(x, gain) }>
}"""


def test_an_input_that_only_a_branch_reads_may_be_a_dummy(daemon, connection, tmp_path):
    model, x = connection.load(parsed(MERGED)), np.float32([1, 2, 3])
    for dummy in 0, 1, 2, 3:
        assert model(x, np.ones(dummy, "f4"), x, np.array(False)).tolist() == [1, 4, 9]
    with pytest.raises(gpufuse.Error, match=r"Add.*\[3\] and \[2\]"):
        model(x, x[:2], x, np.array(True))

    (tmp_path / "model.onnx").write_bytes(parsed(MERGED))
    inputs = {"x": x, "past": x[:0], "gain": x, "has_past": False}
    np.savez(tmp_path / "inputs.npz", **inputs)
    bindings = [f"-i{name}={tmp_path / 'inputs.npz'}" for name in inputs]
    [y] = daemon.report("submit", tmp_path / "model.onnx", *bindings)["outputs"]
    assert y["first_values"] == [1, 4, 9]


@pytest.mark.parametrize("overlap", [0, 0.3, 0.9])
def test_thousands_of_boxes_are_suppressed_as_in_onnx_runtime(connection, overlap):
    source = parsed("""(float[1, n, 4] boxes, float[1, 2, n] scores, float[1] overlap)
        => (int64[?, 3] y) <int64[1] most = {100000}> {
            y = NonMaxSuppression(boxes, scores, most, overlap) }""")
    generator = np.random.default_rng(0)
    corners = generator.uniform(0, 500, (1, 3001, 2))
    boxes = np.concatenate([corners, corners + generator.lognormal(2.5, 1, corners.shape)], 2)
    boxes[0, :3] = [[-1e30, 0, 1e30, 1], [7, 7, 7, 7], [90, 90, 10, 10]]
    inputs = {
        "boxes": boxes.astype("f4"),
        "scores": generator.permutation(6002).reshape(1, 2, -1).astype("f4"),
        "overlap": np.float32([overlap]),
    }
    [expected] = runtime_session(source).run(None, inputs)
    np.testing.assert_array_equal(connection.load(source)(**inputs), expected)


def test_new_lengths_and_counts_cost_no_plan(start_daemon):
    """As in a voice: a shape crosses to a later stage, and NonZero divides by a dimension."""
    source = parsed("""(float[3, n] x) => (float[3, n] y, int64[2, ?] places) {
        doubled = Add(x, x) places = NonZero(doubled) rows = Transpose(places)
        chosen = GatherND(doubled, rows) shape = Shape(doubled) zeros = ConstantOfShape(shape)
        y = ScatterND(zeros, rows, chosen) }""")
    with start_daemon().connect() as connection:
        model, plans = connection.load(source), set()
        for length in 33, 35, 37:
            x = np.float32(np.arange(3 * length).reshape(3, -1) % 3 == 0)
            y, places = model(x).values()
            np.testing.assert_array_equal(y, 2 * x)
            np.testing.assert_array_equal(places, np.nonzero(x))
            plans.add(connection.status()["plans"])
    assert len(plans) == 1
