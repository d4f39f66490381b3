"""docs/protocol.md, held to its word by a client that shares no code with the project."""

import json
import re
import struct
from pathlib import Path

import msgpack
import pytest

import harness
from serving import AFFINE
from wire import HEADER, SEALED, Client, Refused, frame, memfd

PAGE = (harness.ROOT / "docs/protocol.md").read_text()


@pytest.fixture
def client(daemon):
    with Client(daemon.socket, label="wire") as client:
        yield client


def test_the_daemon_serves_exactly_the_documented_requests(client):
    tables = re.findall(r"^\| type \| fields \| reply \|\n((?:\|.*\n)+)", PAGE, re.M)
    documented = re.findall(r"^\| `(\w+)`", "".join(tables), re.M)
    assert client.greeting["version"] == 1
    assert sorted(client.greeting["capabilities"]) == sorted(documented)


def test_status_has_the_documented_fields(client):
    table = re.search(r"^\| `status` field .*\n((?:\|.*\n)+)", PAGE, re.M)[1]
    documented = re.findall(r"`(\w+)`", "".join(row.split("|")[1] for row in table.splitlines()))
    status = client.call("status")
    assert set(status) - {"id"} == set(documented)
    ours = next(each for each in status["connections"] if each["label"] == "wire")
    assert set(ours) >= set(re.findall(r'"(\w+)"', table))


def test_a_job_from_start_to_end(client):
    workload = client.load(AFFINE)
    x, _ = client.share([0, 1, 2, 3])
    assert client.call("shapes", workload=workload, inputs=[x])["shapes"] == [[4]]
    y, result = client.share([0] * 4)
    client.call("submit", workload=workload, inputs=[x], outputs=[y])
    assert result.tolist() == [1, 3, 5, 7]


def test_pipelined_jobs_take_effect_in_order(client):
    workload = client.load(AFFINE)
    resident = client.call("tensor_create", dtype="f32", shape=[4])["tensor"]
    y, result = client.share([0] * 4)
    ids = [client.send("fill", destination=resident, value=struct.pack("<f", 1))]
    for _ in range(10):
        ids.append(client.send("submit", workload=workload, inputs=[resident], outputs=[resident]))
    ids.append(client.send("copy", source=resident, destination=y))
    client.call("sync")
    assert set(ids) == set(client.replies)
    assert result.tolist() == [2047] * 4


def test_views_and_constants_in_shared_memory(client):
    declared = {"name": "b", "dtype": "f32", "shape": [2]}
    add = AFFINE | {"constants": [declared], "ops": [{"op": "Add", "in": ["x", "b"], "out": ["y"]}]}
    with memfd(bytes(64) + struct.pack("<2f", 10, 20), SEALED) as file:
        workload = client.load(add, file, constants=[declared | {"offset": 64}])
    x, _ = client.share([0, 1, 2, 3])
    y, result = client.share([-1] * 4)
    backwards = {"tensor": x, "shape": [2], "offset": 12, "strides": [-2]}
    middle = {"tensor": y, "shape": [2], "offset": 4}
    client.call("submit", workload=workload, inputs=[backwards], outputs=[middle])
    assert result.tolist() == [-1, 13, 21, -1]


def test_a_frame_may_arrive_a_byte_at_a_time(client):
    for byte in frame({"type": "sync", "id": 99}):
        client.socket.send(bytes([byte]))
    assert client.receive() == {"id": 99}


@pytest.mark.parametrize(
    ("type", "fields", "code", "words"),
    [
        ("levitate", {}, "unsupported", "levitate"),
        ("sync", {"hurry": True}, "invalid", "hurry"),
        ("tensor_create", {"dtype": "f32"}, "invalid", "shape"),
        ("tensor_share", {"dtype": "f32", "shape": [1]}, "invalid", "descriptor"),
        ("tensor_release", {"tensor": 1}, "stale", ""),
        ("open", {"name": "nothing"}, "not_found", "nothing"),
        ("tensor_accept", {"ticket": bytes(16)}, "not_found", "ticket"),
    ],
)
def test_a_refusal_has_a_code_and_the_connection_goes_on(client, type, fields, code, words):
    with pytest.raises(Refused, match=f"^{code}: .*{words}"):
        client.call(type, **fields)
    assert client.call("sync")


def test_nil_leaves_an_optional_field_out(client):
    x, _ = client.share([0])
    client.call("submit", workload=client.load(AFFINE), inputs=[x], outputs=[x], deadline_ms=None)


def test_a_later_client_is_given_our_version(daemon):
    with Client(daemon.socket, greet=False) as client:
        assert client.call("hello", version=1000)["version"] == 1


@pytest.mark.parametrize(
    ("data", "code"), [(frame({"type": "sync"}), "invalid"), (HEADER.pack(2**32 - 1, 0), "limit")]
)
def test_a_fault_of_no_request_has_the_id_0(client, data, code):
    client.socket.sendall(data)
    reply = client.receive()
    assert (reply["id"], reply["error"]["code"]) == (0, code)


class Replay:
    """A recorded value that starts with $ is the daemon's to choose, and stands for its choice."""

    def __init__(self):
        self.chosen = {}

    def fill(self, value):
        if isinstance(value, dict) and set(value) == {"hex"}:
            return bytes.fromhex(value["hex"])
        if isinstance(value, dict) and set(value) == {"msgpack"}:
            return msgpack.packb(value["msgpack"])
        if isinstance(value, dict):
            return {key: self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        return self.chosen.get(value, value)

    def match(self, recorded, actual):
        """A reply may have gained fields."""
        if isinstance(recorded, dict):
            for key in recorded:
                self.match(recorded[key], actual[key])
        elif isinstance(recorded, list):
            for pair in zip(recorded, actual, strict=True):
                self.match(*pair)
        elif isinstance(recorded, str) and recorded.startswith("$"):
            self.chosen[recorded] = actual
        else:
            assert actual == recorded


def test_a_conversation_of_version_1_still_goes_the_same_way(daemon):
    recording = Path(__file__).parent / "compatibility/conversation-1.jsonl"
    replay, files = Replay(), {}
    with Client(daemon.socket, greet=False) as client:
        for step in map(json.loads, recording.read_text().splitlines()):
            if name := step.get("memfd"):
                files[name] = memfd(bytes.fromhex(step["contents"]), step["seals"])
            client.send(file=files.get(name), **replay.fill(step["request"]))
            replay.match(step["reply"], client.receive())
            for name, contents in step.get("then", {}).items():
                files[name].seek(0)
                assert files[name].read().hex() == contents
    for file in files.values():
        file.close()
