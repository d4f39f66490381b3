"""The execution provider, under the stock ONNX Runtime and beside its CPU provider."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import gpufuse
import harness
from gpufuse.onnxruntime import PROVIDER, InferenceSession, provider
from machine import Machine

pytestmark = pytest.mark.usefixtures("plugin")
in_python = pytest.mark.unsanitized


def from_runtime(minor):
    """For what docs/onnxruntime.md says that older runtimes lack."""
    is_older = int(onnxruntime.__version__.split(".")[1]) < minor
    return pytest.mark.skipif(is_older, reason=f"it needs ONNX Runtime 1.{minor}")


def model(text, **weights):
    opsets = '"": 18, "ai.onnx.ml": 3, "com.microsoft": 1'
    parsed = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> g {text}")
    parsed.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return parsed.SerializeToString()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def on_cpu(source):
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def assert_same(ours, theirs, tolerance=1e-4):
    for result, expected in zip(ours, theirs, strict=True):
        assert_allclose(result, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.fixture
def agree(daemon):
    """Holds a model's results to the CPU provider's, in so many jobs for each run."""

    def check(source, *feeds, jobs=1):
        session, reference = InferenceSession(source, socket=daemon.socket), on_cpu(source)
        before = daemon.status()["jobs"]
        for feed in feeds:
            assert_same(session.run(None, feed), reference.run(None, feed))
        assert jobs is None or daemon.status()["jobs"] - before == jobs * len(feeds)
        return session

    return check


ADD = model("(float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }")
WEIGHT = normal(160, 128)  # large enough to stand as an input in trials
LAYER = model("(float[n, 160] x) => (float[n, 128] y) { p = MatMul(x, w) y = Relu(p) }", w=WEIGHT)
PICK = model(
    """(float[n] x) => (float[2] y) <int64[2] places = {1, 3}> {
        s = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)
        y = Gather(s, places)
    }"""
)


@in_python
def test_a_whole_model_is_one_job_at_any_size(agree, capfd):
    session = agree(LAYER, *({"x": normal(rows, 160)} for rows in (3, 5, 0, 3, 301)))
    assert type(session) is onnxruntime.InferenceSession
    assert session.get_providers() == [PROVIDER, "CPUExecutionProvider"]
    assert "gpufuse" not in capfd.readouterr().err


@in_python
def test_what_we_lack_cuts_a_model_as_seldom_as_it_can(agree, capfd):
    source = model(
        """(float[n] x) => (float[n] y, float[n] a) {
            a = Neg(x)
            b = ai.onnx.ml.Binarizer(a)
            c = ai.onnx.ml.Binarizer(x)
            d = Add(c, x)
            e = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(d)
            y = Sum(a, b, e)
        }"""
    )
    agree(source, {"x": normal(9)}, jobs=2)
    said = capfd.readouterr().err
    assert "takes 3 of 6 nodes, as 2 jobs" in said
    assert "operator ai.onnx.ml.Binarizer" in said and "operator ai.onnx.ml.Scaler" in said


@in_python
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("s = Cast<to = 8>(x) y = Cast<to = 1>(s)", "string"),
        (
            "s = SequenceConstruct(x, x) t = SequenceErase(s) y = ConcatFromSequence<axis = 0>(t)",
            "no tensor",
        ),
        (
            "a = Constant<value_ints = [0, 1, 2, 3, 4, 5, 6, 7]>() s = Unsqueeze(x, a)"
            " y = ReduceSum<keepdims = 0>(s, a)",
            "more than 8 axes",
        ),
    ],
)
def test_values_that_we_cannot_hold_stay_with_the_runtime(agree, capfd, text, reason):
    agree(model(f"(float[n] x) => (float[m] y) {{ {text} }}"), {"x": normal(4)}, jobs=0)
    assert reason in capfd.readouterr().err


@in_python
def test_weights_that_must_be_constants(agree):
    product = "com.microsoft.MatMulNBits<K = 512, N = 512, bits = 4, block_size = 32>"
    source = model(
        f"""(float[n, 512] x) => (float[n, 512] y) {{
            p = {product}(x, w, s)
            y = {product}(p, w, s)
        }}""",
        w=np.random.default_rng(0).integers(0, 256, (512, 16, 16), np.uint8),
        s=normal(512 * 16) / 100,
    )
    agree(source, {"x": normal(1, 512)})


@in_python
def test_tensors_may_belie_what_the_model_declares(agree):
    agree(ADD, *({"x": normal(9), "z": normal(size)} for size in (9, 1, 9)))
    unranked = model("(float[] x) => (float[] y) { y = Neg(x) }")
    agree(unranked, *({"x": normal(*shape)} for shape in [(9,), (3, 3), (9,)]))


@in_python
def test_shapes_that_elements_decide(agree):
    reshape = model("(float[n] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    agree(reshape, *({"x": normal(6), "s": np.int64(s)} for s in ([2, 3], [3, 2], [2, 3])))
    find = model("(float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    agree(find, *({"x": np.float32(x)} for x in ([0, 3, 0], [1, 0, 1], [0, 0, 0])), jobs=None)


@in_python
def test_an_initializer_that_is_an_input_can_be_overridden(agree):
    source = model("(float[9] x, float[9] z) => (float[9] y) { y = Add(x, z) }", z=normal(9) + 1)
    agree(source, {"x": normal(9)}, {"x": normal(9), "z": -normal(9) / 2})


@in_python
@pytest.mark.parametrize("name", ["w", "b"])
def test_the_options_may_replace_a_constant(start_daemon, name):
    daemon, feed = start_daemon(), {"x": normal(3, 160)}
    weights = {"w": WEIGHT, "b": normal(128)}
    text = "(float[n, 160] x) => (float[n, 128] y) { p = MatMul(x, w) y = Max(p, b) }"
    settings, other = onnxruntime.SessionOptions(), {name: -weights[name]}
    value = onnxruntime.OrtValue.ortvalue_from_numpy(other[name])
    settings.add_initializer(name, value)
    session = InferenceSession(model(text, **weights), settings, socket=daemon.socket)
    expected = on_cpu(model(text, **weights | other)).run(None, feed)
    assert_same(session.run(None, feed), expected)
    daemon.restart()
    assert_same(session.run(None, feed), expected)
    assert daemon.status()["jobs"] == 1


@in_python
@from_runtime(27)
@pytest.mark.parametrize("other", ["Identity", "ai.onnx.ml.Binarizer"])
def test_an_if_is_taken_whole_or_else_in_its_bodies(agree, capfd, other):
    source = model(
        f"""(float[n, 160] x, bool c) => (float[n, m] y) {{
            y = If(c) <
                then_branch = a () => (float[n, 128] t) {{ p = MatMul(x, w) t = Relu(p) }},
                else_branch = b () => (float[n, 160] e) {{ q = {other}(x) e = Neg(q) }}>
        }}""",
        w=WEIGHT,
    )
    agree(source, *({"x": normal(3, 160), "c": np.array(c)} for c in (True, False)))
    assert ("not If" in capfd.readouterr().err) == (other != "Identity")


@in_python
@from_runtime(27)
def test_a_loop_is_one_job(agree):
    source = model(
        """(float[9] x) => (float[9] y) <int64 turns = {3}, bool yes = {1}> {
            z = Neg(x)
            y = Loop(turns, yes, x) <
                body = b (int64 i, bool c, float[9] a) => (bool d, float[9] e) <float k = {3}> {
                    d = Identity(c)
                    m = Mul(a, k)
                    e = Add(m, z)
                }>
        }"""
    )
    agree(source, {"x": normal(9)})


@in_python
@from_runtime(24)
def test_a_sequence_map_stays_with_the_runtime(daemon):
    source = model(
        """(seq(float[n]) x) => (seq(float[n]) y) {
            y = SequenceMap(x) <body = b (float[n] a) => (float[n] e) { e = Neg(a) }>
        }"""
    )
    [[y]] = InferenceSession(source, socket=daemon.socket).run(None, {"x": [normal(9)]})
    assert_array_equal(y, -normal(9))


@in_python
def test_threads_run_one_session_at_once(daemon):
    session = InferenceSession(ADD, socket=daemon.socket)

    def work(thread):
        for turn in range(20):
            x = normal(9 + 2 * thread + 40_000 * (turn == 10)) + turn
            assert_array_equal(session.run(None, {"x": x, "z": x})[0], x + x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@in_python
def test_an_error_has_our_sentence_and_the_session_goes_on(agree):
    session = agree(PICK, {"x": normal(9)})
    with pytest.raises(InvalidArgument, match=r"gpufuse: .*index"):
        session.run(None, {"x": normal(3)})
    assert_array_equal(session.run(None, {"x": np.arange(9, dtype="f4")})[0], [0, 4])


@in_python
def test_with_no_daemon_it_declines_and_says_so(tmp_path, capfd):
    session = InferenceSession(ADD, socket=tmp_path / "absent.sock")
    assert "gpufuse takes no nodes: no gpufused answers at" in capfd.readouterr().err
    assert_array_equal(session.run(None, {"x": normal(9), "z": normal(9)})[0], 2 * normal(9))


@in_python
def test_a_session_outlives_a_fork_and_a_restart(start_daemon):
    daemon, feed = start_daemon(), {"x": normal(3, 160)}
    session, expected = InferenceSession(LAYER, socket=daemon.socket), on_cpu(LAYER).run(None, feed)

    def run():
        assert_same(session.run(None, feed), expected)

    run()
    before = daemon.status()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(harness.PATIENCE)
    assert child.exitcode == 0
    run()
    after = daemon.status()
    assert after["jobs"] == 3
    assert all(after[key] == before[key] for key in ("plans", "weight_fills", "weight_bytes"))

    daemon.stop()
    with pytest.raises(Fail, match="gpufuse: no gpufused answers"):
        run()
    daemon.start()
    run()
    daemon.restart()
    run()
    assert daemon.status()["jobs"] == 1


@in_python
@from_runtime(25)
def test_options(daemon):
    feed, settings = {"x": normal(3, 160)}, onnxruntime.SessionOptions()
    [exact] = on_cpu(LAYER).run(None, feed)
    for precision in None, "f16":
        arguments = LAYER, settings, ["CPUExecutionProvider"], [{}]
        session = InferenceSession(
            *arguments, socket=daemon.socket, precision=precision, label="me"
        )
        with daemon.connect() as connection:
            direct = connection.load(LAYER, precision=precision)(**feed)
        assert_array_equal(session.run(None, feed)[0], direct)
        assert_allclose(direct, exact, atol=0.1)
        assert "me" in [each["label"] for each in daemon.status()["connections"]]
    with pytest.raises(gpufuse.Error, match="tf32 or f16"):
        provider(socket=daemon.socket, precision="f8")
    with pytest.raises(Exception, match='precision, not "speed"'):
        misspelt = [(PROVIDER, {"socket": str(daemon.socket), "speed": "1"})]
        onnxruntime.InferenceSession(LAYER, providers=misspelt, enable_fallback=False)


@in_python
def test_it_stands_for_the_runtimes_class(daemon, monkeypatch):
    class Derived(InferenceSession):
        pass

    monkeypatch.setenv("GPUFUSE_SOCKET", str(daemon.socket))
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    plain = onnxruntime.InferenceSession(ADD)
    derived = Derived(ADD, providers=onnxruntime.get_available_providers())
    assert isinstance(plain, InferenceSession)
    assert not isinstance(plain, Derived | None)
    assert type(derived) is Derived
    assert plain.get_providers()[0] == derived.get_providers()[0] == PROVIDER


@in_python
def test_the_optimised_model_is_saved_without_us(daemon, tmp_path):
    feed, settings = {"x": normal(3, 160)}, onnxruntime.SessionOptions()
    settings.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    session = InferenceSession(LAYER, settings, socket=daemon.socket)
    assert_same(session.run(None, feed), on_cpu(saved).run(None, feed))
    assert (session.get_providers()[0], settings.optimized_model_filepath) == (PROVIDER, saved)


@in_python
def test_one_changed_line_starts_a_daemon(tmp_path):
    (tmp_path / "add.onnx").write_bytes(ADD)
    program = f"""
import sys, numpy, gpufuse
assert "onnxruntime" not in sys.modules
session = gpufuse.onnxruntime.InferenceSession({str(tmp_path / "add.onnx")!r})
x = numpy.ones(9, "f4")
print(session.run(None, dict(x=x, z=x))[0].sum(), gpufuse.connect().status()["jobs"])
"""
    with Machine() as machine:
        assert machine.run(sys.executable, "-c", program).stdout.split() == ["18.0", "1"]


@in_python
def test_part_of_a_scikit_learn_pipeline(daemon, capfd):
    from skl2onnx import to_onnx
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = normal(60, 8)
    steps = StandardScaler(), PCA(3), RandomForestClassifier(5, random_state=0)
    pipeline = make_pipeline(*steps).fit(x, np.take(["high", "low", "middle"], x[:, :3].argmax(1)))
    session = InferenceSession(to_onnx(pipeline, x[:1]).SerializeToString(), socket=daemon.socket)
    before = daemon.status()["jobs"]
    labels, chances = session.run(None, {"X": x})
    assert daemon.status()["jobs"] == before + 1
    assert list(labels) == list(pipeline.predict(x))
    assert_allclose([row["high"] for row in chances], pipeline.predict_proba(x)[:, 0], atol=1e-6)
    assert "not TreeEnsembleClassifier" in capfd.readouterr().err


@in_python
@from_runtime(25)
def test_a_library_that_takes_providers(daemon):
    from onnx_asr.preprocessors.resampler import Resampler

    sound = normal(2, 4800), np.int64([4800, 3000])
    ours, theirs = (
        Resampler(16_000, {"providers": [*first, "CPUExecutionProvider"]})
        for first in ([provider(socket=daemon.socket)], [])
    )
    before = daemon.status()["jobs"]
    assert_same(ours(*sound, 48_000), theirs(*sound, 48_000))
    assert daemon.status()["jobs"] == before + 1


def test_from_c(daemon, plugin, tmp_path):
    [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "pick.onnx").write_bytes(PICK)
    command = [harness.program("test-provider"), runtime, plugin, tmp_path / "pick.onnx"]
    before = daemon.status()["jobs"]
    done = harness.run([*command, daemon.socket, "9", "3", "11", "13"], tmp_path)
    first, failed, *others = done.stdout.splitlines()
    assert [first, *others] == ["0 4 "] * 3
    assert "gpufuse: " in failed and "index" in failed
    assert daemon.status()["jobs"] - before == 16


def test_the_library_exports_only_what_the_runtime_asks_for(plugin):
    listed = subprocess.check_output(["nm", "-Dj", "--defined-only", plugin], text=True).split()
    assert [name for name in listed if name[0] != "_"] == ["CreateEpFactories", "ReleaseEpFactory"]
