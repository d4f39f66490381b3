"""A plan serves a class of shapes: what a new size costs, and that its numbers are right."""

import json

import numpy as np
import pytest

import gpufuse
import harness
from serving import query


def softmax(x):
    powers = np.exp(x.astype(float))
    return powers / powers.sum(-1, keepdims=True)


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def settled(connection):
    harness.await_builds(connection)
    return connection.status()


def graph(inputs, *ops):
    """Each operator is (name, operands, attributes). Result n is "vn", the last the output."""
    return {
        "version": 1,
        "inputs": [{"name": n, "dtype": "f32", "shape": shape} for n, shape in inputs.items()],
        "ops": [
            {"op": op, "in": operands, "out": [f"v{n}"], "attrs": attributes}
            for n, (op, operands, attributes) in enumerate(ops)
        ],
        "outputs": [f"v{len(ops) - 1}"],
    }


def integers(*values):
    return {"dtype": "i64", "shape": [len(values)], "data": list(values)}


def test_a_new_size_in_a_known_class_is_not_planned(start):
    """The shape is computed as exporters do it, and its length is used as a number too."""
    exported = graph(
        {"x": ["batch", "length", 12]},
        ("Shape", ["x"], {"end": 2}),
        ("Concat", ["v0", integers(3, -1)], {"axis": 0}),
        ("Reshape", ["x", "v1"], {}),
        ("Slice", ["v0", integers(1), integers(2)], {}),
        ("Cast", ["v3"], {"to": "f32"}),
        ("Div", ["v2", "v4"], {}),
        ("ReduceMean", ["v5", integers(1)], {}),
    )
    with start().connect() as connection:
        model = connection.load(exported)
        for length in (37, *range(33, 64, 2)):
            x = draw(3, length, 12)
            expected = (x.reshape(3, length, 3, 4).astype(float) / length).mean(1, keepdims=True)
            np.testing.assert_allclose(model(x=x), expected, atol=1e-7)
        status = settled(connection)
    assert (status["plans"], status["compiles"]) == (1, 1)


@pytest.mark.deadline(60)
def test_a_plan_that_can_serve_does_so_while_a_better_one_builds(start):
    """The first plan knows of no alignment, and the second has whole vectors."""
    daemon, faults = start.faulty()
    with daemon.connect() as connection:
        model = connection.load(graph({"a": [8, 8], "b": [8, "n"]}, ("MatMul", ["a", "b"], {})))

        def check(n):
            a, b = draw(8, 8), draw(8, n)
            np.testing.assert_allclose(model(a=a, b=b), a.astype(float) @ b, atol=1e-5)

        check(37)
        faults.hang_in_compile = 1
        check(40)
        assert connection.status()["background_tunings"] == 1
        faults.hang_in_compile = 0
        assert settled(connection)["plans"] == 2
        check(56)
        assert settled(connection)["plans"] == 2


@pytest.mark.deadline(60)
def test_a_new_class_of_built_kernels_waits_for_nobodys_build(start):
    daemon, faults = start.faulty()
    with daemon.connect() as warm:
        model = warm.load(graph({"x": ["rows", 48]}, ("Softmax", ["x"], {})))
        model(x=draw(3, 48))
        faults.hang_in_compile = 1
        cold = [daemon.connect() for _ in range(12)]
        jobs = [
            each.load(graph({"x": [count + 1]}, ("Tan", ["x"], {}))).submit({"x": draw(count + 1)})
            for count, each in enumerate(cold)
        ]
        np.testing.assert_allclose(model(x=draw(99, 48)), softmax(draw(99, 48)), rtol=1e-5)
        faults.hang_in_compile = 0
        for job, connection in zip(jobs, cold, strict=True):
            job.wait()
            connection.close()


def sources(ctl, path, target, **dimensions):
    sizes = [f"--dim={name}={size}" for name, size in dimensions.items()]
    report = ctl("explain", path, "--target", target, "--source", "--json", *sizes)
    return [kernel["source"] for kernel in json.loads(report.stdout)["kernels"]]


@pytest.mark.parametrize("target", ["portable", "cpu", "nvidia-sm90"])
def test_no_size_leaks_into_a_kernel_that_has_run_out_of_arguments(ctl, tmp_path, target):
    ops = [("Concat", [f"v{n - 1}" if n else "x", "x"], {"axis": 1}) for n in range(40)]
    path = tmp_path / "growing.json"
    path.write_text(json.dumps(graph({"x": [3, "length"]}, *ops)))
    assert sources(ctl, path, target, length=37) == sources(ctl, path, target, length=59)


def test_a_kernel_works_out_the_sizes_that_it_has_no_arguments_for(connection):
    ops = [("Concat", [f"v{n - 1}" if n else "x", "x"], {"axis": 1}) for n in range(20)]
    model = connection.load(graph({"x": [3, "length"]}, *ops))
    for length in 37, 59, 5:
        assert np.array_equal(model(x=draw(3, length)), np.tile(draw(3, length), 21))


def test_dimensions_that_must_be_equal_still_make_attention(connection):
    """Nothing but the Add says that the mask is as long as the past and the present together."""
    shapes = {"q": ["new", 8], "past": ["past", 8], "mask": ["all"]}
    model = connection.load(
        graph(
            shapes,
            ("Concat", ["past", "q"], {"axis": 0}),
            ("Transpose", ["v0"], {}),
            ("MatMul", ["q", "v1"], {}),
            ("Add", ["v2", "mask"], {}),
            ("Softmax", ["v3"], {}),
            ("MatMul", ["v4", "v0"], {}),
        )
    )
    for new, past in (5, 11), (7, 9), (6, 13):
        q, before, mask = draw(new, 8), draw(past, 8), draw(new + past)
        keys = np.concatenate([before, q]).astype(float)
        result = model(q=q, past=before, mask=mask)
        np.testing.assert_allclose(result, softmax(q @ keys.T + mask) @ keys, atol=1e-5)
    kernels = model.explain(inputs={"q": q, "past": before, "mask": mask})["kernels"]
    assert "attention" in [kernel["kind"] for kernel in kernels]
    with pytest.raises(gpufuse.Error, match="cannot be broadcast"):
        model(q=q, past=before, mask=draw(new + past + 2))


def test_mixed_lengths_tune_their_class_and_no_shape(start):
    daemon = start(tune="rapid", daemon={"hot_jobs": 4})
    with daemon.connect() as connection:
        model = connection.load(graph({"x": ["length"]}, ("Neg", ["x"], {})))
        lengths = range(1025, 1125, 2)
        for length in list(lengths) * 6:
            model(x=draw(length))
        assert settled(connection)["plans"] == 2
        for length in lengths:
            assert np.array_equal(model(x=draw(length)), -draw(length))
    daemon.stop()
    assert query(daemon.cache, "SELECT count(*) FROM tunings") == [(1,)]


def test_a_reproducible_result_does_not_depend_on_the_jobs_before_it(start):
    sums = graph({"x": ["length"]}, ("ReduceSum", ["x"], {})) | {"reproducible": True}
    results = []
    for earlier in (), (20001, 30000), (3,):
        with start().connect() as connection:
            model = connection.load(sums)
            for length in earlier:
                model(x=draw(length))
            results.append(model(x=draw(25000)).tobytes())
    assert len(set(results)) == 1
