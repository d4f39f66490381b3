"""States that grow in place: whatever is done to them, they hold what copies would."""

import itertools

import numpy as np
import pytest
from onnx import parser

import gpufuse
from serving import ramp, refused, workload
from test_batches import harbour  # noqa: F401
from test_state import PAST, TABLE, Stream, decoder, rows


def concatenating(inputs, *ops, axis, **options):
    described = workload(inputs, *ops, **options)
    for op in described["ops"]:
        op["attrs"] = {"axis": axis} if op["op"] == "Concat" else {}
    return described


@pytest.fixture(scope="module")
def model(shared_daemon):
    with shared_daemon.connect() as connection:
        yield connection.load(decoder())


def test_only_the_new_rows_are_written(model):
    sizes = {"batch": 2, "rows": 9, "n": 1, "length": 4000}
    moved = [
        max(kernel["bytes_moved"] for kernel in model.explain(sizes, state=state)["kernels"])
        for state in (model.state(), None)
    ]
    past = 2 * 4000 * 4 * 4
    assert past < moved[0] < 1.02 * past and moved[1] >= 2 * past


@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_jobs_failures_copies_and_cuts(model, seed):
    generator = np.random.default_rng(seed)
    states = [(model.state(), [])]
    for _ in range(150):
        state, held = states[generator.integers(len(states))]
        match generator.choice(["run"] * 5 + ["copy", "cut", "cut", "set", "fail"]):
            case "run":
                held += (new := list(generator.integers(9, size=generator.choice([1, 40]))))
                total = model.run(rows(*new), state=state)["y"]
                np.testing.assert_array_equal(total[:, 0], TABLE[:, held].sum(1))
            case "copy":
                states = [*states[-3:], (state.copy(), held.copy())]
            case "cut":
                del held[generator.integers(len(held) + 1) :]
                state.cut(len(held))
            case "set":
                held[:] = generator.integers(9, size=40)
                state[PAST] = TABLE[:, held]
            case "fail":
                with pytest.raises(gpufuse.Error, match="out of range"):
                    model.run(rows(99), state=state)
    for state, held in states:
        assert state[PAST].tobytes() == TABLE[:, held].tobytes()


@pytest.mark.lengthy
def test_kept_replaced_and_appended_tensors_in_one_state(connection):
    ports = {"x": [2, 3], "all": [2, "n"], "window": [2, "m"], "same": [2, "k"]}
    model = connection.load(
        concatenating(
            ports,
            ("Concat", "all", "x", "new_all"),
            ("Concat", "window", "x", "longer"),
            ("Slice", "longer", [-7], [99], [1], "new_window"),
            ("Identity", "same", "new_same"),
            ("Concat", "new_window", "same", "new_all", "y"),
            axis=1,
            outputs=["y", "new_all", "new_window", "new_same"],
        )
    )
    state, same, xs = model.state(), -ramp(10).reshape(2, 5), ramp(42).reshape(2, 21)
    state["same"] = same
    for end in range(3, 22, 3):
        y = model.run({"x": xs[:, end - 3 : end]}, state=state)["y"]
        np.testing.assert_array_equal(y, np.hstack([xs[:, :end][:, -7:], same, xs[:, :end]]))
    np.testing.assert_array_equal(state["window"], xs[:, -7:])
    np.testing.assert_array_equal(state["same"], same)


@pytest.mark.lengthy
def test_a_cut_across_two_dimensions_that_grow(connection):
    ports = {"past": ["n", "m"], "x": [1, "m"]}
    model = connection.load(concatenating(ports, ("Concat", "past", "x", "present"), axis=0))
    state, x = model.state(capacity={"m": 9}), ramp(12).reshape(3, 4)
    state["past"] = x[:1]
    model.run({"x": x[1:2]}, state=state)
    state.cut(3, "m")
    for _ in range(2):
        model.run({"x": x[2:, :3]}, state=state)
    np.testing.assert_array_equal(state["past"], x[[0, 1, 2, 2], :3])


def test_single_numbers_are_appended_by_a_gpus_kernels(start):
    ports = {"past": ["n"], "x": ["m"]}
    with start("--target", "portable").connect() as connection:
        model = connection.load(concatenating(ports, ("Concat", "past", "x", "present"), axis=0))
        state = model.state()
        for x in np.split(ramp(9), [2, 3, 4]):
            model.run({"x": x}, state=state)
        np.testing.assert_array_equal(state["past"], ramp(9))


def scattering(dtype="f32"):
    """A cache of fixed size. A bad word fails before it is written, and a bad pick after."""
    ports = {"past": (dtype, [2, 3, 500, 8]), "table": (dtype, [9, 2, 3, 1, 8])}
    ports |= {"word": ("i64", []), "starts": ("i64", [2]), "pick": ("i64", [1])}
    return workload(
        ports,
        ("Gather", "table", "word", "row"),
        ("Hardmax", "row", "new"),
        ("TensorScatter", "past", "new", "starts", "present"),
        ("ReduceMax", "present", [2], "peaks"),
        ("Gather", "peaks", "pick", "y"),
        outputs=["y", "present"],
    )


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=pytest.mark.lengthy)])
def test_a_cache_of_fixed_size_is_written_in_place(connection, dtype):
    model = connection.load(scattering(dtype))
    real = model.inputs[0].dtype
    table = np.eye(8, dtype=real)[np.random.default_rng(0).integers(8, size=(9, 2, 3, 1))]

    def write(state, held, word, *starts, pick=1):
        inputs = {"table": table, "word": word, "starts": starts, "pick": [pick]}
        y = model.run(inputs, state=state)["y"]
        held[[0, 1], :, list(starts)] = table[word, :, :, 0]
        np.testing.assert_array_equal(y, held.max(2, keepdims=True)[[pick]])

    state, held = model.state(), np.zeros((2, 3, 500, 8), real)
    assert "it writes into a state" in [k["ended"] for k in model.explain(state=state)["kernels"]]
    write(state, held, 1, 0, 7)
    copy, held_by_copy = state.copy(), held.copy()
    write(state, held, 2, 0, 499)
    for word, start in (99, 3), (3, 500):
        with pytest.raises(gpufuse.Error, match="out of range"):
            write(state, held, word, 3, start)
    np.testing.assert_array_equal(state["past"], held)
    write(copy, held_by_copy, 4, 5, 6)

    with pytest.raises(gpufuse.Error, match="out of range"):
        write(state, held, 5, 1, 1, pick=2)
    for act in lambda: write(state, held, 5, 1, 1), lambda: state["past"]:
        with pytest.raises(gpufuse.Error, match="invalid until it is rewritten"):
            act()
    state["past"] = held
    write(state, held, 5, 1, 1)
    np.testing.assert_array_equal(copy["past"], held_by_copy)


def test_a_turn_takes_one_request_once_shapes_are_known(model, monkeypatch):
    state = model.state()
    model.run(rows(0), state=state)
    monkeypatch.delattr(gpufuse.Tensor, "_start_download")
    total = model.run(rows(1), state=state)["y"]
    np.testing.assert_array_equal(total[:, 0], TABLE[:, :2].sum(1))


@pytest.mark.parametrize("count", ["allocation", "call"])
def test_a_move_that_fails_anywhere_leaves_the_state_as_it_was(start, count):
    """A copy's first job moves it."""
    daemon, faults = start.faulty()
    with daemon.connect() as connection:
        model = connection.load(decoder())
        state, y = model.state(), {"y": connection.resident((2, 1, 4))}
        for row in range(3):
            model.run(rows(row), y, state=state)
        state.copy()[PAST]
        for n in itertools.count(1):
            copy, held = state.copy(), [0, 1, 2, 3]
            setattr(faults, f"failing_{count}", target := getattr(faults, f"{count}s") + n)
            try:
                model.run(rows(3), y, state=copy)
            except gpufuse.Error:
                held.pop()
            setattr(faults, f"failing_{count}", 0)
            is_past_the_end = getattr(faults, f"{count}s") < target
            np.testing.assert_array_equal(copy[PAST], TABLE[:, held])
            if is_past_the_end:
                break
        assert n > 3


class Talker(Stream):
    def __init__(self, client, length):
        super().__init__(client)
        self.held, self.next = [], length % 3
        self.y, self.total = client.shared(np.zeros((2, 1, 4), "f4"))
        self.table, _ = client.shared(TABLE)
        for _ in range(length):
            self.submit()
            self.check()

    def submit(self):
        self.job = self.send(self.next)

    def check(self):
        if self.next == 99:
            with refused("index"):
                self.client.wait(self.job)
        else:
            self.client.wait(self.job)
            self.held.append(self.next)
            np.testing.assert_array_equal(self.total[:, 0], TABLE[:, self.held].sum(1))
        self.next = (self.next + 1) % 3


@pytest.mark.concurrent
def test_jobs_of_different_states_and_lengths_share_launches(harbour):  # noqa: F811
    port = harbour()
    first = port.connect()
    clients = [first, first, *(port.connect() for _ in range(18))]
    talkers = port.warm([Talker(client, 22 - i) for i, client in enumerate(clients)])
    talkers[3].next = 99
    counts = port.run(talkers)
    assert counts["batched_jobs"] == len(talkers) and counts["batches"] <= 2
    for talker in talkers:
        np.testing.assert_array_equal(talker.read(), TABLE[:, talker.held])


def test_an_empty_placeholder_keeps_the_tensor(connection):
    """As Optimum's merged decoders give for the encoder's keys, after their first turn."""
    model = connection.load(
        parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            model (float[batch, 3] x, float[batch, 3] past, bool first)
                => (float[batch, 3] y, float[any, 3] present) {
                y, present = If (first) <
                    then_branch = a () => (float[batch, 3] s, float[batch, 3] t) {
                        s = Neg(x) t = Neg(x)
                    },
                    else_branch = b () => (float[batch, 3] u, float[0, 3] v) {
                        u = Add(x, past) v = Constant <value = float[0, 3] {}> ()
                    }>
            }""")
    )
    state, x = model.state(), ramp(6).reshape(2, 3)
    for turn in range(3):
        y = model.run({"x": x + turn, "first": np.array(turn == 0)}, state=state)["y"]
        np.testing.assert_array_equal(y, np.full_like(x, turn) if turn else -x)
    np.testing.assert_array_equal(state["past"], -x)


READERS = [
    "y = CumSum(across, one)",
    "y = MatMul(across, present)",
    "y = MatMul(present, across)",
    "y = Softmax(across)",
    "y, at = TopK(across, two)",
    "y = Sin(across)",
    'at = Cast <to = 7> (present) y = ScatterElements <reduction = "max"> (x, at, present)',
    "picture = Unsqueeze(across, front) y = MaxPool <kernel_shape = [1, 2]> (picture)",
]


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_every_kind_plans_a_past_far_shorter_than_its_class(start, target):
    with start("--target", target).connect() as connection:
        for reader, width in itertools.product(READERS, [1, 64]):
            source = parser.parse_model(f"""
                <ir_version: 8, opset_import: ["": 18]>
                model (float[1, {width}] x, float[n, {width}] past) => (float[] present, float[] y)
                <int64 one = {{1}}, int64[1] two = {{2}}, int64[2] front = {{0, 1}}> {{
                    present = Concat <axis = 0> (past, x) across = Transpose(present) {reader}
                }}""")
            model = connection.load(source)
            for length in 2, 5, 40:
                assert model.explain({"n": length}, state=model.state())["kernels"]
