"""Small kernels that share one launch. Without a GPU, Intel's runtime runs a GPU's kernels."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

import gpufuse
import harness
from graphs.graph import Graph
from graphs.recipes import random_case
from graphs.runner import Checker
from harness import heat
from networks import llama, runtime_session
from serving import workload
from test_thin_products import linear, quantised

pytestmark = pytest.mark.unsanitized
lengthy = pytest.mark.lengthy


@pytest.fixture(scope="module")
def daemon(shared_daemon):
    if shared_daemon.status()["matrix"] != "portable":
        yield shared_daemon
    elif not harness.INTEL.exists():
        pytest.skip("Intel's runtime is not installed")
    else:
        on_intel = {"device": "0", "environment": harness.ON_INTEL}
        with harness.Daemon("--target", "portable", **on_intel) as own:
            yield own


def launches(daemon, work):
    before = daemon.status()["launches"]
    work()
    return daemon.status()["launches"] - before


def check_in_a_convoy(daemon, g, most_launches=1):
    with Checker(daemon) as check, closing(check.load(case := g.case())):
        check.repeats = False
        alone = launches(daemon, lambda: check(case))
        heat(daemon, partial(check.run, case, case.expected()))
        assert launches(daemon, lambda: check(case)) <= most_launches < alone


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "product"),
    [
        ("f32", 1, 64, linear),
        pytest.param("f16", 1, 584, linear, marks=lengthy),
        pytest.param("bf16", 1, 128, linear, marks=lengthy),
        pytest.param("f16", 1, 256, quantised, marks=lengthy),
    ],
)
def test_layers_take_one_launch(daemon, dtype, rows, width, product):
    """Each result is kept, and rounded to a few levels, so that the reference stays sharp."""
    g = Graph()
    x = g.random(dtype, rows, width)
    for _ in range(4):
        y = g.keep(product(g, g.RMSNormalization(x, g.weights(dtype, width)), width))
        x = g.Add(g.random(dtype, rows, width), g.Mul(y, 2.0**-10))
    check_in_a_convoy(daemon, g)


@lengthy
def test_maps_and_reductions_of_different_sizes(daemon):
    g = Graph()
    x = g.random("f32", 48, 80)
    for _ in range(3):
        x = g.Sub(x, g.ReduceMax(x, [1]))
        x = g.Add(x, g.ReduceMin(x, [0]))
    check_in_a_convoy(daemon, g, 2)


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=lengthy)])
def test_convolutions_and_windows_of_a_small_picture(daemon, dtype):
    g = Graph()
    x = g.random(dtype, 2, 16, 13, 11)
    for side in 3, 1:
        wide = g.keep(g.Conv(x, g.weights(dtype, 40, 16, side, side), pads=[side // 2] * 4))
        wide = g.keep(g.Conv(wide, g.weights(dtype, 40, 1, 3, 3), pads=[1] * 4, group=40))
        y = g.keep(g.Conv(g.Relu(wide), g.weights(dtype, 16, 40, 1, 1)))
        x = g.Add(g.random(dtype, 2, 16, 13, 11), g.Mul(y, 2.0**-14))
    check_in_a_convoy(daemon, g, 2)


@lengthy
@pytest.mark.parametrize(("dtype", "depth"), [("f16", 64), ("bf16", 264), ("f32", 72)])
def test_layers_of_an_encoder(daemon, dtype, depth):
    """With sibling products and attention."""
    g = Graph()
    x = g.random(dtype, 1, 37, 128)
    for _ in range(2):
        heads = (g.keep(g.MatMul(x, g.weights(dtype, 128, 128))) for _ in "qkv")
        y = g.keep(g.Attention(*(g.Mul(h, 2.0**-4) for h in heads), q_num_heads=4, kv_num_heads=4))
        y = g.keep(g.Sigmoid(g.MatMul(y, g.weights(dtype, 128, depth))))
        y = g.keep(g.MatMul(y, g.weights(dtype, depth, 128)))
        x = g.keep(g.Add(g.random(dtype, 1, 37, 128), g.Mul(y, 2.0**-16)))
    check_in_a_convoy(daemon, g, 6)


@lengthy
@pytest.mark.parametrize("dtypes", [("f16", "bf16"), ("bf16", "f32")])
def test_products_that_differ_only_in_type(daemon, dtypes):
    g = Graph()
    for dtype in 2 * dtypes:
        g.Cast(g.MatMul(*(g.random(dtype, 128, 128) for _ in "ab")), to="f32")
    check_in_a_convoy(daemon, g)


@lengthy
@pytest.mark.parametrize("first", range(0, 120, 6))
def test_random_graphs_once_they_are_hot(daemon, first):
    with Checker(daemon) as check:
        check.repeats = False
        for case in map(random_case, range(first, first + 6)):
            with closing(check.load(case)):
                heat(daemon, partial(check.run, case, case.expected()))
                check(case, most_unknown=1)


def encoder(dtype):
    """Of sentences of any length, in three layers."""
    random, ops = np.random.default_rng(0), [("Gather", "table", "words", "x0")]
    for i in range(3):
        ops += [("MatMul", f"x{i}", f"weights{i}", f"h{i}"), ("Softmax", f"h{i}", f"x{i + 1}")]
    weights = {f"weights{i}": 3 * random.normal(size=(96, 96)) for i in range(3)}
    weights["table"] = random.normal(size=(50, 96)) / 10
    constants = {name: (dtype, list(each.shape)) for name, each in weights.items()}
    stored = {name: each.astype(f"f{int(dtype[1:]) // 8}") for name, each in weights.items()}
    return workload({"words": ("i64", ["n"])}, *ops, constants=constants), stored


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=lengthy)])
def test_each_job_of_a_batch_has_a_crew(daemon, dtype):
    """They differ in length, and one at a time has a bad word."""
    described, weights = encoder(dtype)
    random = np.random.default_rng(1)
    with daemon.connect() as connection:
        model = connection.load(described, weights)

        def turn(count=12):
            lengths = 2 + (126 * random.random(count) ** 3).astype(int)
            sentences = [random.integers(50, size=length) for length in lengths]
            sentences[bad := random.integers(count)][-1] = 50
            jobs = [model.submit({"words": words}) for words in sentences]
            with pytest.raises(gpufuse.Error, match="out of range"):
                jobs.pop(bad).wait()
            for job, words in zip(jobs, sentences[:bad] + sentences[bad + 1 :]):
                x = weights["table"][words].astype("f8")
                for i in range(3):
                    x = softmax(x @ weights[f"weights{i}"], axis=1)
                np.testing.assert_allclose(job.wait()["x3"], x, rtol=0.03, atol=1e-4)

        for _ in range(2):
            heat(daemon, turn)
        before = daemon.status()
        for count in 3, 12, 70:
            turn(count)
        grown = {key: daemon.status()[key] - before[key] for key in ("launches", "batches")}
        alone = 85 - (daemon.status()["batched_jobs"] - before["batched_jobs"])
        assert grown["batches"] > 0
        assert grown["launches"] <= grown["batches"] + 6 * alone


class Talk:
    """A decoder with a state, beside ONNX Runtime."""

    def __init__(self, model, session, sizes, dtype, length):
        generator = np.random.default_rng(length)
        self.model, self.session, self.length, self.state = model, session, length, model.state()
        self.tolerance = 1e-4 if dtype == "f4" else 2e-2
        self.pasts = llama.pasts(sizes, length, dtype)
        for name, past in self.pasts.items():
            self.pasts[name] = self.state[name] = generator.standard_normal(past.shape).astype(
                dtype
            )

    def submit(self):
        self.inputs = llama.inputs([self.length % 100], self.length)
        self.job = self.model.submit(self.inputs, state=self.state)

    def check(self):
        expected, *presents = self.session.run(None, self.inputs | self.pasts)
        error = np.abs(self.job.wait()["logits"] - expected).max()
        assert error < self.tolerance * np.abs(expected).max()
        self.pasts, self.length = dict(zip(self.pasts, presents)), self.length + 1

    def step(self):
        self.submit()
        self.check()


DECODERS = [
    (llama.Sizes(12, 192, 3, 1, 320, 200), "f2", None),
    (llama.Sizes(3, 256, 2, 1, 8704, 200), "f2", 4),
    (llama.Sizes(3, 160, 4, 4, 96, 200), "f4", None),
]


@lengthy
@pytest.mark.parametrize(("sizes", "dtype", "bits"), DECODERS)
def test_a_decoder_at_any_length_and_after_a_bad_token(daemon, tmp_path, sizes, dtype, bits):
    path = llama.export(tmp_path, sizes, dtype, bits)
    with daemon.connect() as connection:
        model, session = connection.load(path), runtime_session(path)
        talk = Talk(model, session, sizes, dtype, 20)
        alone = launches(daemon, talk.step)
        heat(daemon, talk.step)
        assert launches(daemon, talk.step) < alone
        with pytest.raises(gpufuse.Error, match="out of range"):
            model.run(llama.inputs([sizes.words], talk.length), state=talk.state)
        talk.step()
        for length in 2, 255, 511, 600:
            talk = Talk(model, session, sizes, dtype, length)
            for _ in range(3):
                talk.step()


@lengthy
@pytest.mark.parametrize(("sizes", "dtype", "bits"), DECODERS[:2])
@pytest.mark.parametrize("connections", [3, 19])
def test_decoders_side_by_side(daemon, tmp_path, connections, sizes, dtype, bits):
    """Their convoys meet on the device, alone and in batches."""
    path = llama.export(tmp_path, sizes, dtype, bits)
    session, models = (
        runtime_session(path),
        [daemon.connect().load(path) for _ in range(connections)],
    )
    talks = [Talk(m, session, sizes, dtype, 5 + 31 * i) for i, m in enumerate(models)]

    def turn():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Talk.submit, talks))
        for talk in talks:
            talk.check()

    for _ in range(2):
        heat(daemon, turn)
    turn()
    for model in models:
        model.connection.close()


def check_syntax(source):
    clang = "clang -x cl -cl-std=CL1.2 -Dasm=__asm__ -cl-no-stdinc -include opencl-c.h"
    clang += " -target nvptx64--nvidiacl -march=sm_80 -fsyntax-only -Werror -"
    done = subprocess.run(clang.split(), input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtypes", [("f16", "bf16"), ("f16", "f32"), ("bf16", "f64")])
def test_legs_of_different_types_have_matrix_steps_of_their_own(ctl, tmp_path, dtypes):
    g = Graph()
    for dtype in 2 * dtypes:
        g.Cast(g.MatMul(*(g.random(dtype, 128, 128) for _ in "ab")), to="f32")
    (tmp_path / "w.json").write_text(json.dumps(g.case().workload))
    options = "--target", "nvidia-sm80", "--precision", "tf32", "--source", "--json"
    [convoy] = json.loads(ctl("explain", tmp_path / "w.json", *options).stdout)["convoys"]
    assert convoy["source"].count("void OWN(body)") == 2
    for dtype in dtypes:
        assert f".{dtype}.{dtype}.".replace("f32", "tf32") in convoy["source"]
    check_syntax(convoy["source"])


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=lengthy)])
def test_on_nvidia_a_token_takes_a_launch_for_several_layers(ctl, tmp_path, bits):
    path = llama.export(tmp_path, llama.Sizes(10, 64, 4, 2, 96, 128), "f2", bits)
    sizes = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 30}
    sizes["past_sequence_length + sequence_length"] = 31
    options = [f"--dim={name}={size}" for name, size in sizes.items()]
    report = ctl("explain", path, "--target", "nvidia-sm90", "--source", "--json", *options)
    convoys = json.loads(report.stdout)["convoys"]
    assert sum(convoy["groups"] for convoy in convoys) == 52 and len(convoys) <= 3
    check_syntax(convoys[0]["source"])
