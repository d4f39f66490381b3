"""The cache: what it keeps, what becomes of a bad one, and the operator's requests."""

import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgpack
import numpy as np
import pytest

import harness
import wire
from serving import BIASED, DOUBLE, NEGATE, Client, check_serving, query, ramp, refused

MANUAL = harness.ROOT / "docs/cache.md"
VERSION_1 = harness.ROOT / "tests/system/compatibility/cache-1.sql"
KERNELS = "SELECT count(*) FROM kernels"


@pytest.fixture(scope="module")
def filled():
    """A cache that holds DOUBLE, tuned for 4,096 elements."""
    with harness.Daemon() as daemon:
        with Client(daemon) as client:
            client.call("tune", workload=client.load(DOUBLE), dimensions={"n": 4096}, level="rapid")
        daemon.stop()
        yield daemon.cache


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copy(filled, tmp_path / "cache.db")


def builds(daemon):
    status = check_serving(daemon)
    return status["compiles"], status["cache_hits"]


def warnings(daemon):
    return [line for line in daemon.log.splitlines() if "warning" in line and "cache" in line]


def test_after_a_restart_nothing_compiles_and_the_tuning_is_kept(start, cache):
    assert builds(start(cache=cache)) == (0, 1)
    used = query(cache, "SELECT key FROM kernels WHERE hits > 0")
    assert used == query(cache, "SELECT kernel FROM tunings")
    assert query(cache, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.concurrent
def test_a_kernel_that_many_ask_for_builds_once(start):
    daemon = start()

    def ask(index):
        with Client(daemon) as client:
            return client.apply(client.load(NEGATE), ramp(4096 + 64 * index))[-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [-4095 - 64 * index for index in range(8)]
    with Client(daemon) as client:
        assert client.status()["compiles"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
    ids=["cut short", "flipped"],
)
def test_a_damaged_binary_is_found_and_rebuilt(start, cache, damage):
    for key, binary in query(cache, "SELECT key, binary FROM stored_kernels"):
        query(cache, "UPDATE stored_kernels SET binary = ? WHERE key = ?", damage(binary), key)
    [(key,)] = query(cache, "SELECT kernel FROM tunings")
    daemon = start(cache=cache)
    with Client(daemon) as client:
        assert key in client.call("cache_verify")["damaged"]
        assert builds(daemon) == (1, 0)
        assert key not in client.call("cache_verify")["damaged"]


def test_another_drivers_binaries_and_bundles_are_not_used(start, cache):
    with Client(start(cache=cache)) as client, wire.memfd(b"", 0) as file:
        client.call("cache_export", file)
        bundle, driver = file.read(), client.status()["driver"]
    daemon, _ = start.faulty(cache=cache, faults={"other_driver": 1})
    assert builds(daemon) == (1, 0)
    with (
        Client(daemon) as client,
        wire.memfd(bundle, wire.SEALED) as file,
        refused("unsupported", driver),
    ):
        client.call("cache_import", file)


def test_a_bundle_starts_another_machine_with_no_compile(start, cache):
    with Client(start(cache=cache)) as client, wire.memfd(b"", 0) as file:
        assert client.call("cache_export", file)["tunings"] == 1
        bundle = file.read()
    damaged = msgpack.unpackb(bundle)
    damaged["kernels"][-1]["binary"] += b"!"
    daemon = start()
    with Client(daemon) as client:
        for bad in (bundle[:-1], msgpack.packb(damaged), b"{}"):
            with wire.memfd(bad, wire.SEALED) as file, refused("invalid", "bundle"):
                client.call("cache_import", file)
        assert query(daemon.cache, KERNELS) == [(0,)]
        with wire.memfd(bundle, wire.SEALED) as file:
            client.call("cache_import", file)
    assert builds(daemon) == (0, 1)


def test_a_locked_cache_costs_one_warning(start):
    daemon = start()
    with closing(sqlite3.connect(daemon.cache)) as holder, Client(daemon) as client:
        holder.execute("BEGIN EXCLUSIVE")
        client.check_serving()
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())
        assert len(warnings(daemon)) == 1 and "locked" in client.status()["cache_fault"]
        holder.rollback()
        client.apply(client.load_with(BIASED, bias=ramp()), ramp())
        assert client.status()["cache_fault"] is None


def test_a_full_cache_costs_one_warning(start):
    """A trigger stands in for the disk, which a test cannot fill."""
    daemon = start()
    refusal = "SELECT raise(FAIL, 'database or disk is full')"
    query(daemon.cache, f"CREATE TRIGGER full BEFORE INSERT ON stored_kernels BEGIN {refusal}; END")
    with Client(daemon) as client:
        client.check_serving()
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())
    assert len(warnings(daemon)) == 1 and "full" in daemon.log


def test_a_read_only_cache_is_read_and_costs_one_warning(start, cache):
    cache.chmod(0o444)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if cache.owner() == "root" else []
    daemon = start(cache=cache, wrapper=as_a_user)
    assert builds(daemon) == (0, 1)
    with Client(daemon) as client:
        assert np.array_equal(client.apply(client.load(NEGATE), ramp()), -ramp())
    assert len(warnings(daemon)) == 1 and "readonly" in daemon.log


def test_a_cache_that_cannot_be_made_costs_one_warning(start, cache):
    daemon = start(cache=cache / "under a file")
    assert builds(daemon) == (1, 0) and len(warnings(daemon)) == 1


@pytest.mark.parametrize("kept", [0, 4096], ids=["header", "pages"])
def test_a_corrupt_cache_is_set_aside(start, cache, kept):
    contents = cache.read_bytes()
    cache.write_bytes(corrupt := contents[:kept].ljust(len(contents), b"\xa5"))
    assert builds(start(cache=cache)) == (1, 0)
    assert cache.with_name("cache.db.corrupt-1").read_bytes() == corrupt
    assert query(cache, KERNELS) == [(1,)]


@pytest.mark.parametrize(
    ("change", "words"), [("user_version = 99", "newer"), ("application_id = 7", "another program")]
)
def test_a_newer_or_foreign_database_is_left_untouched(start, cache, change, words):
    query(cache, f"PRAGMA {change}")
    contents, daemon = cache.read_bytes(), start(cache=cache)
    assert builds(daemon) == (1, 0) and words in daemon.log
    daemon.stop()
    assert cache.read_bytes() == contents


def test_the_least_recently_used_kernels_make_way(start, cache):
    [(size,)] = query(cache, "SELECT sum(bytes) + min(bytes) / 2 FROM kernels")
    query(cache, "UPDATE stored_kernels SET last_used = 1")
    daemon = start(cache=cache, daemon={"cache_size": size})
    with Client(daemon) as client:
        client.apply(client.load(NEGATE), ramp())
    assert query(cache, "SELECT sum(bytes) <= ?, max(last_used) > 1 FROM kernels", size) == [(1, 1)]


def test_no_tensor_or_constant_is_stored(start):
    daemon, marked = start(), np.full(4096, 1234.5678, np.float32)
    with Client(daemon) as client:
        biased = client.load_with(BIASED, bias=marked)
        client.apply(biased, marked)
    daemon.stop()
    contents = daemon.cache.read_bytes()
    assert query(daemon.cache, KERNELS) == [(1,)]
    assert marked[:1].tobytes() not in contents and b"1234.5" not in contents


def test_the_manuals_queries_and_columns(start, cache):
    start(cache=cache)
    manual = MANUAL.read_text()
    queries = re.findall(r"```sql\n(.*?)```", manual, re.S)
    assert len(queries) >= 3
    for sql in queries:
        assert harness.run(["sqlite3", "-readonly", cache, sql], cache.parent).stdout, sql
    for name in ("kernels", "tunings"):
        section = manual.split(f"## `{name}`")[1].split("\n## ")[0]
        documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.M)))
        assert documented == [row[1] for row in query(cache, f"PRAGMA table_info({name})")]


def test_a_cache_of_version_1_still_opens(start, tmp_path):
    cache = tmp_path / "old.db"
    with closing(sqlite3.connect(cache)) as database:
        database.executescript(VERSION_1.read_text())
    before = {name: query(cache, f"SELECT * FROM {name}")[0] for name in ("kernels", "tunings")}
    daemon = start(cache=cache)
    with Client(daemon) as client:
        assert client.call("cache_verify") | {"id": 0} == {"id": 0, "checked": 1, "damaged": []}
        shown = client.call("cache_show", key=before["kernels"][0][:8])
    for row, old in (shown["kernel"], before["kernels"]), (shown["tunings"][0], before["tunings"]):
        assert tuple(row.values())[: len(old)] == old
    assert builds(daemon) == (1, 0) and not warnings(daemon)
    assert query(cache, KERNELS) == [(2,)]
