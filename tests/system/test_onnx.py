"""The ONNX importer, through gpufusectl. Most translations are judged with no kernel: the saved
workload goes to the NumPy reference, and the model itself to ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper, parser
from safetensors.numpy import load_file

import reference
from networks import runtime_session

X = np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)
W = np.arange(4, dtype=np.float32)


def model_of(body, opset=17, inputs="float[n, 3, 4, 4] x", outputs="float y", **initializers):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    model = parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {body} }}")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name, value in initializers.items():
        is_tensor = isinstance(value, TensorProto)
        model.graph.initializer.append(value if is_tensor else numpy_helper.from_array(value, name))
    return model


@pytest.fixture
def translate(ctl, tmp_path):
    """Returns the workload and its named constants; or, with status=1, the refusal."""

    def run(model, status=0):
        source, saved = tmp_path / "model.onnx", tmp_path / "saved.json"
        if isinstance(model, onnx.ModelProto):
            source.write_bytes(model.SerializeToString())
        else:
            source = model
        done = ctl("import", source, "-o", saved, status=status)
        if status:
            return done.stderr
        weights = tmp_path / "saved.json.safetensors"
        return json.loads(saved.read_text()), load_file(weights) if weights.exists() else {}

    return run


def test_a_model_runs_from_its_file_and_once_imported(daemon, tmp_path):
    onnx.save(model_of("t = Add(x, w) y = Relu(t)", w=W), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", X)
    for saved in "model.json", "model.msgpack":
        daemon.ctl("import", "model.onnx", "-o", saved, cwd=tmp_path)
    for name in "model.onnx", "model.json", "model.msgpack":
        daemon.ctl("submit", tmp_path / name, "-i", "x=x.npy", "-o", f"{name}.out", cwd=tmp_path)
        assert_array_equal(np.load(tmp_path / f"{name}.out/y.npy"), np.maximum(X + W, 0))
    plan = daemon.report("explain", tmp_path / "model.onnx", "--dim", "n=5")
    assert [kernel["ops"] for kernel in plan["kernels"]] == [["Add", "Relu"]]


def test_precision_rounds_the_operands_of_an_f32_model(connection):
    """1 + 2^-12 is 1 in f16, and a device may also leave it as it is."""
    x, w = np.full((8, 16), 1 + 2**-12, np.float32), np.eye(16, dtype=np.float32)
    model = model_of("y = MatMul(x, w)", inputs="float[8, 16] x", w=w).SerializeToString()
    assert_array_equal(connection.load(model)(x), x)
    rounded = connection.load(model, precision="f16")(x)
    assert rounded.dtype == np.float32 and np.isin(rounded, [1, 1 + 2**-12]).all()


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
        (9, 'y = Upsample <mode = "linear"> (x, larger)'),
        (10, "y = Resize (x, larger)"),
        (10, "y = Resize (x, smaller)"),
        (11, 'y = MaxPool <kernel_shape = [2, 2], pads = [1, 1, 1, 1], auto_pad = "VALID"> (x)'),
        (11, 'y = MaxPool <kernel_shape = [2, 2], auto_pad = ""> (x)'),
        (10, 'y = Resize <mode = "linear"> (x, smaller)'),
        (11, "y = Resize (x, nothing, larger)"),
        (9, "y = Slice <starts = [1, -3], ends = [9, -1], axes = [1, 3]> (x)"),
        (10, "y = Clip <max = 0.5> (x)"),
        (10, "y = Clip <min = -inf, max = 0.5> (x)"),
        (10, "y = Pad <pads = [0, 0, 1, 2, 0, 1, 0, 1], value = 1.5> (x)"),
        (10, "y = Dropout <ratio = 0.3> (x)"),
        (11, "a, y = Split <axis = 1, split = [1, 2]> (x)"),
        (13, "a, y = Split <axis = 2> (x)"),
        (11, "y = Softmax (x)"),
        (11, "y = LogSoftmax <axis = -2> (x)"),
        (11, "y = Softmax <axis = 3> (x)"),
        (13, "y = Softmax <axis = 1> (x)"),
        (12, "t = Unsqueeze <axes = [0, -1]> (x) y = Squeeze <axes = [0]> (t)"),
        (12, "y = ReduceSum <axes = [0, 2], keepdims = 0> (x)"),
        (17, "y = ReduceMean <axes = [-1]> (x)"),
        (17, "y = ReduceMax (x)"),
        (19, "t = Cast <to = 6, saturate = 1> (x) y = CastLike (t, x)"),
        (13, "c = Constant <value_floats = [1.0, 2.0, 3.0, 4.0]> () y = Mul (x, c)"),
    ],
)
def test_old_opsets_keep_their_meaning(translate, connection, opset, body):
    scales = {"larger": [1, 1, 1.5, 2.5], "smaller": [1, 1, 0.6, 0.8], "nothing": []}
    for name, values in scales.items():
        if name in body:
            tensor = f"float[{len(values)}] {{{', '.join(map(str, values))}}}"
            body = f"{name} = Constant <value = {tensor}> () {body}"
    model = model_of(body, opset)
    [expected] = runtime_session(model.SerializeToString()).run(None, {"x": X})
    workload, constants = translate(model)
    actual = reference.evaluate(workload, constants | {"x": X})["y"]
    assert_allclose(actual.data, expected, rtol=1e-5, atol=1e-6)
    assert connection.load(workload).output_shapes({"x": X}) == {"y": expected.shape}


def test_opset_6_broadcasts_at_an_axis(translate):
    workload, constants = translate(model_of("y = Sub <broadcast = 1, axis = 2> (x, w)", 6, w=W))
    actual = reference.evaluate(workload, constants | {"x": X})["y"]
    assert_array_equal(actual.data, X.astype(float) - W[:, None])


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (1, 3, 1, 1), (1,)])
def test_opset_6_has_slopes_by_channel_however_they_are_made(translate, shape):
    slope = W[1 : 1 + np.prod(shape)].reshape(shape)
    for body in "y = PRelu(x, w)", "t = Identity(w) y = PRelu(x, t)":
        workload, constants = translate(model_of(body, 6, w=slope))
        actual = reference.evaluate(workload, constants | {"x": X})["y"]
        assert_allclose(actual.data, np.where(X < 0, X * slope.reshape(-1, 1, 1), X), 1e-6)


def test_nodes_come_in_any_order_and_outputs_twice(connection):
    body = "y = Add(a, b) b = Mul(a, c) c = Constant <value_float = 2.0> () a = Relu(x)"
    model = connection.load(model_of(body, outputs="float y, float y").SerializeToString())
    assert [port.name for port in model.outputs] == ["y"]
    assert_allclose(model(x=X), 3 * np.maximum(X, 0), 1e-6)


def test_a_long_chain_in_reverse(translate):
    model = model_of("y = Neg(t1)")
    model.graph.node.extend(
        helper.make_node("Neg", [f"t{i + 1}" if i < 20_000 else "x"], [f"t{i}"])
        for i in range(1, 20_001)
    )
    assert [op["out"] for op in translate(model)[0]["ops"][-2:]] == [["t1"], ["y"]]


@pytest.mark.parametrize("placeholder", ["None", "-1", "?", ""])
def test_unknown_sizes_are_not_one_size(connection, placeholder):
    model = model_of("y = Relu(x)")
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = placeholder
    assert connection.load(model.SerializeToString()).output_shapes({"x": X}) == {"y": X.shape}


def sparse(values, indices, shape):
    values, indices = numpy_helper.from_array(values, "w"), numpy_helper.from_array(indices)
    return helper.make_sparse_tensor(values, indices, shape)


def test_it_does_not_matter_how_a_constant_is_stored(connection, tmp_path):
    """These scales enlarge one axis and shrink another, which opset 10 rounds in opposite ways."""
    scales, resize = np.float32([1, 1, 0.6, 1.5]), "y = Resize(x, w)"
    scattered = sparse(scales, np.arange(4), [4])
    models = [model_of(resize, 10, w=scales) for _ in range(2)]
    onnx.external_data_helper.convert_model_to_external_data(models[1], size_threshold=0)
    models += [model_of(f"w = Div(v, two) {resize}", 10, v=2 * scales, two=np.float32(2))]
    models += [model_of(resize, 10)]
    models[-1].graph.sparse_initializer.append(scattered)
    for form in [
        {"value": numpy_helper.from_array(scales)},
        {"value_floats": scales.tolist()},
        {"sparse_value": scattered},
    ]:
        models.append(model_of(resize, 10))
        models[-1].graph.node.append(helper.make_node("Constant", [], ["w"], **form))
    [expected] = runtime_session(models[0].SerializeToString()).run(None, {"x": X})
    for model in models:
        onnx.save(model, tmp_path / "model.onnx")
        assert_array_equal(connection.load(tmp_path / "model.onnx")(x=X), expected)


def test_sparse_initializers(translate):
    def model(indices, shape=(2, 3)):
        result = model_of("y = Shape(w)")
        result.graph.sparse_initializer.append(sparse(W[1:3], np.array(indices), shape))
        return result

    for indices in [1, 5], [[0, 1], [1, 2]]:
        assert translate(model(indices))[1]["w"].tolist() == [[0, 1, 0], [0, 0, 2]]
    assert "value 1 is out of range" in translate(model([1, 6]), status=1)
    assert "value 0 is out of range" in translate(model([[0, 3], [1, 2]]), status=1)
    assert "an integer index for each" in translate(model([1]), status=1)
    assert "more than 1 GiB" in translate(model([1, 5], [2**20, 2**20]), status=1)


def test_symbols_stay_and_initializers_are_not_inputs(translate):
    inputs = "float[batch, ?, 4] x, float[4] w"
    workload, constants = translate(model_of("y = Add(x, w)", inputs=inputs, w=W, unused=X))
    assert workload["inputs"] == [{"name": "x", "dtype": "f32", "shape": ["batch", "x.1", 4]}]
    assert list(constants) == ["w"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_tensors_as_typed_lists(translate, dtype):
    w = np.array([[0, 1], [-2, 100]]).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(w.dtype), w.shape, w)
    assert not tensor.raw_data
    assert_array_equal(translate(model_of("y = Shape(w)", w=tensor))[1]["w"], w, strict=True)


def test_a_refusal_lists_all_that_is_missing(translate):
    body = "a = StringSplit(x) b = com.example.Magic(a) c = Cast <to = 8> (b) y = StringSplit(c)"
    message = translate(model_of(body, 28, "float[2, 2] x, complex64[2] z, float[] r"), status=1)
    for item in "StringSplit", "com.example.Magic", "string", "complex64", 'input "r"':
        assert message.count(item) == 1, message


def test_a_refusal_looks_into_subgraphs_and_functions(translate):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        model (bool c, float[2, 2] x) => (float[2, 2] y) {
            y = If (c) <then_branch = a () => (float[2, 2] t) { t = own.Outer(x) },
                        else_branch = b () => (string[2, 2] e) { d = SequenceAt(x)
                                                                 e = Cast <to = 8> (d) }>
        }
        <domain: "own", opset_import: ["": 17, "own": 1]>
        Outer <slope> (x) => (y) {
            h = StringSplit(x) t = LeakyRelu <alpha: float = @slope> (h) y = own.Other(t)
        }
        <domain: "own", opset_import: ["": 17]>
        Uncalled (x) => (y) { y = Bernoulli(x) }
    """)
    listed = translate(model, status=1).strip().split("without: ")[1].split(", ")
    operators = {f"operator {name}" for name in ("own.Other", "StringSplit", "SequenceAt")}
    assert sorted(listed) == sorted(operators | {"type string"})


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (model_of("y = Relu(x)", 1000), "opset 1000"),
        (model_of("y = Fill(x, x)"), "operator Fill"),
        (model_of("y = Dropout(x)", 6), "training with Dropout"),
        (model_of("a, b, c, y, d = BatchNormalization(x, x, x, x, x)", 9), "saved statistics"),
        (model_of("t = Add(x, y) y = Relu(t)"), "form a cycle"),
        (model_of("y = Add(x, w)", w=TensorProto(name="w", data_type=1, dims=[3])), "needs 3"),
        (model_of("y = Add(x, w)", w=TensorProto(name="w", data_type=1, dims=[-3])), "size -3"),
        (onnx.ModelProto(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(translate, model, text):
    assert text in translate(model, status=1)


def test_deeply_nested_subgraphs_are_only_refused(translate, tmp_path):
    def field(number, payload):
        size, length = len(payload), []
        while size > 127:
            length.append(size & 127 | 128)
            size >>= 7
        return bytes([number << 3 | 2, *length, size]) + payload

    graph = b""
    for _ in range(20_000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(field(7, graph))
    assert "nest beyond 32" in translate(tmp_path / "deep.onnx", status=1)


def with_external_data(location, **fields):
    tensor = TensorProto(name="w", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model_of("y = Add(x, w)", w=tensor).SerializeToString()


def test_external_data_as_onnx_saves_it(translate, tmp_path):
    model = model_of("t = Add(x, v) y = Add(t, w)", v=X, w=W)
    onnx.save(model, tmp_path / "big.onnx", save_as_external_data=True, size_threshold=0)
    constants = translate(tmp_path / "big.onnx")[1]
    assert_array_equal(constants["v"], X)
    assert_array_equal(constants["w"], W)


def test_external_data_in_a_download_cache(translate, tmp_path):
    """There the model and its data are both links into one folder."""
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    for name, content in ("model.onnx", with_external_data("w.bin")), ("w.bin", W.tobytes()):
        (tmp_path / f"blobs/{len(content)}").write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{len(content)}")
    assert_array_equal(translate(tmp_path / "snapshot/model.onnx")[1]["w"], W)


@pytest.mark.parametrize("model_store", ["blobs/ab", "models--a/blobs"])
@pytest.mark.parametrize("data_store", ["blobs/cd", "models--a/blobs", "elsewhere"])
def test_external_data_in_a_cache_with_shared_blobs(translate, tmp_path, model_store, data_store):
    """Hugging Face's keeps small files with their repository, and large ones by their hash."""
    folder = tmp_path / "models--a/snapshots/1/onnx"
    folder.mkdir(parents=True)
    for name, store, content in [
        ("model.onnx", model_store, with_external_data("w.bin")),
        ("w.bin", data_store, W.tobytes()),
    ]:
        (tmp_path / store).mkdir(parents=True, exist_ok=True)
        (tmp_path / store / str(len(content))).write_bytes(content)
        (folder / name).symlink_to(f"../../../../{store}/{len(content)}")
    if data_store == "elsewhere":
        assert "stays in the model's folder" in translate(folder / "model.onnx", status=1)
    else:
        assert_array_equal(translate(folder / "model.onnx")[1]["w"], W)
    (folder / "plain.onnx").write_bytes(with_external_data("w.bin"))
    assert "stays in the model's folder" in translate(folder / "plain.onnx", status=1)


def test_external_data_comes_only_from_beside_the_model(translate, tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "model-other.bin"
    folder.mkdir()
    outside.write_bytes(W.tobytes())
    (folder / "w.bin").write_bytes(W.tobytes())
    (folder / "link.bin").symlink_to(outside)
    for location, fields, text in [
        (f"../{outside.name}", {}, "stays in the model's folder"),
        (outside, {}, "stays in the model's folder"),
        ("link.bin", {}, "stays in the model's folder"),
        ("absent.bin", {}, "No such file"),
        ("w.bin", {"offset": 2**64 - 8}, "ends after 16 bytes"),
        ("w.bin", {"offset": -1}, "not a number"),
        ("w.bin", {"length": 12}, "need 16"),
    ]:
        (folder / "model.onnx").write_bytes(with_external_data(location, **fields))
        assert text in translate(folder / "model.onnx", status=1)


def test_precision_halves_a_table_of_embeddings_and_no_other(connection):
    random = np.random.default_rng(0)
    tables = {"words": random.random((4096, 256), "f4"), "pairs": random.random((2**19, 2), "f4")}
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        m (int64[3] ids) => (float[3, 256] a, float[3, 2] b) {
            a = Gather(words, ids)  b = Gather(pairs, ids) }""")
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in tables.items())
    ids = np.array([7, 4095, 0])
    a, b = connection.load(model, precision="f16")(ids).values()
    assert_array_equal(a, tables["words"][ids].astype("f2").astype("f4"), strict=True)
    assert_array_equal(b, tables["pairs"][ids], strict=True)
