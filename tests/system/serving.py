"""What the tests of the daemon share: a wire client that speaks NumPy, and a driver that fails.

They use few workloads, since each new kernel costs PoCL half a second.
"""

import ctypes
import mmap
import os
import signal
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest

import harness
import wire

DTYPES = {"float32": "f32", "int64": "i64", "int32": "i32", "uint8": "u8", "float16": "f16"}
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")


def workload(inputs, *ops, constants=(), outputs=None, **options):
    """Inputs are `name: shape` for f32, or `name: (dtype, shape)`; ops `(op, *in, out)`."""

    def ports(shapes):
        typed = {n: s if isinstance(s, tuple) else ("f32", s) for n, s in dict(shapes).items()}
        return [{"name": n, "dtype": dtype, "shape": shape} for n, (dtype, shape) in typed.items()]

    return options | {
        "version": 1,
        "inputs": ports(inputs),
        "constants": ports(constants),
        "ops": [{"op": op, "in": operands, "out": [out]} for op, *operands, out in ops],
        "outputs": outputs or [ops[-1][-1]],
    }


def scaled(factor):
    return workload({"x": ["n"]}, ("Mul", "x", factor, "y"))


DOUBLE = scaled(2.0)
AFFINE = workload({"x": ["n"]}, ("Mul", "x", 2, "t"), ("Add", "t", 1, "y"))
NEGATE = workload({"x": ["n"]}, ("Neg", "x", "y"))
BIASED = workload({"x": [4096]}, ("Add", "x", "bias", "y"), constants={"bias": [4096]})
LOOKUP = workload({"table": ["n"], "at": ("i64", ["m"])}, ("Gather", "table", "at", "y"))


def view(tensor, shape, offset=0, strides=None):
    return {"tensor": tensor, "shape": shape, "offset": 4 * offset, "strides": strides}


def ramp(count=4096):
    return np.arange(count, dtype=np.float32)


@contextmanager
def refused(code, words=""):
    with pytest.raises(wire.Refused) as caught:
        yield
    assert caught.value.code == code and words in str(caught.value), caught.value


class Client(wire.Client):
    def __init__(self, daemon, user=None, **hello):
        """As `user`, if that is given: the kernel notes who connects."""
        if user is None:
            super().__init__(daemon.socket, **hello)
            return
        daemon.directory.chmod(0o711)
        daemon.socket.chmod(0o777)
        os.seteuid(user)
        try:
            super().__init__(daemon.socket, **hello)
        finally:
            os.seteuid(0)

    def status(self):
        return self.call("status")

    def shared(self, values):
        """A handle, and the array in shared memory."""
        with wire.memfd(values.tobytes()) as file:
            dtype, shape = DTYPES[values.dtype.name], list(values.shape)
            handle = self.call("tensor_share", file, dtype=dtype, shape=shape)["tensor"]
            memory = mmap.mmap(file.fileno(), 0)
        return handle, np.frombuffer(memory, values.dtype).reshape(values.shape)

    def resident(self, *shape, dtype="f32"):
        return self.call("tensor_create", dtype=dtype, shape=shape)["tensor"]

    def upload(self, values):
        handle = self.resident(*values.shape, dtype=DTYPES[values.dtype.name])
        source, _ = self.shared(values)
        self.call("copy", source=source, destination=handle)
        self.call("tensor_release", tensor=source)
        return handle

    def download(self, binding, *shape):
        handle, array = self.shared(np.full(shape, np.nan, np.float32))
        self.call("copy", source=binding, destination=handle)
        self.call("tensor_release", tensor=handle)
        return array

    def load_with(self, description, **arrays):
        """Each array's size must be a multiple of 64 bytes."""
        contents, listed = b"", []
        for name, array in arrays.items():
            port = {"name": name, "dtype": DTYPES[array.dtype.name], "shape": array.shape}
            listed.append(port | {"offset": len(contents)})
            contents += array.tobytes()
        with wire.memfd(contents, wire.SEALED) as file:
            return self.load(description, file, constants=listed)

    def submit(self, handle, inputs, outputs, **fields):
        return self.send("submit", workload=handle, inputs=inputs, outputs=outputs, **fields)

    def run(self, handle, inputs, outputs):
        self.wait(self.submit(handle, inputs, outputs))

    def apply(self, handle, values):
        """Runs a workload of one input, and one output like it."""
        (x, _), (y, result) = self.shared(values), self.shared(np.zeros_like(values))
        self.run(handle, [x], [y])
        for tensor in (x, y):
            self.call("tensor_release", tensor=tensor)
        return result

    def check_serving(self):
        assert np.array_equal(self.apply(self.load(DOUBLE), ramp()), 2 * ramp())


def check_serving(daemon):
    """Runs a job on a new connection, and returns the status."""
    with Client(daemon) as client:
        client.check_serving()
        return client.status()


def status_of(daemon):
    with Client(daemon) as client:
        return client.status()


def query(path, sql, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(sql, values).fetchall()


def resident_kib(daemon):
    """Anonymous memory: the heap and the stacks."""
    with open(f"/proc/{daemon.pid}/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


class Faults(ctypes.Structure):
    """`struct controls` of faults.c."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("allocations", "calls", "objects", "programs", "arguments", "launches"),
            *("uploads", "maps"),
            *("failing_allocation", "failing_call", "stalled", "lost"),
            *("hang_in_build", "hang_in_launch", "crash_in_build", "crash_in_launch"),
            "hang_in_compile",
            *("largest_group", "leaked_mappings", "idle_builds", "other_driver", "nvidia_sm"),
            "old_subgroups",
            *("local_bytes", "no_fma", "compute_units", "largest_tiles"),
        )
    ]


class Starter:
    """Starts daemons of a test's own. Keywords that name a section fill the configuration file."""

    def __init__(self, start_daemon, folder):
        self.start_daemon, self.folder = start_daemon, folder
        self.file = folder / "gpufused.conf"

    def configure(self, **sections):
        lines = []
        for section, settings in sections.items():
            lines += [f"[{section}]", *(f"{key} = {value}" for key, value in settings.items())]
        self.file.write_text("\n".join(lines))

    def reload(self, running, **sections):
        before = running.log.count("reloaded")
        self.configure(**sections)
        running.process.send_signal(signal.SIGHUP)
        harness.wait_until(lambda: running.log.count("reloaded") > before, "the reload")

    def __call__(self, *options, **settings):
        names = {"daemon", "user", "connection", "publish"} & set(settings)
        self.configure(**{name: settings.pop(name) for name in names})
        return self.start_daemon("--config", self.file, *options, **settings)

    def faulty(self, *options, faults=(), **settings):
        """A daemon, and the controls of its faults."""
        with open(self.folder / "faults", "w+b") as file:
            file.truncate(ctypes.sizeof(Faults))
            controls = Faults.from_buffer(mmap.mmap(file.fileno(), 0))
        for name, value in dict(faults).items():
            setattr(controls, name, value)
        environment = settings.pop("environment", {}) | {"GPUFUSE_FAULTS": file.name}
        program = harness.program("gpufused-faulty")
        return self(*options, executable=program, environment=environment, **settings), controls


def jam(client, faults):
    """Leaves the device too busy for the client's next job, until `stalled` is cleared."""
    x = client.resident(64)
    double = client.load(scaled(3.0))
    before, faults.stalled = faults.launches, 1
    job = client.submit(double, [x], [x])
    harness.wait_until(lambda: faults.launches > before, "the first launch")
    return job


def jam_every_lane(stack, daemon, faults):
    """For a device that copies tensors, and so has four queues. A first run has one to itself."""
    double, jams = scaled(3.0), [stack.enter_context(Client(daemon)) for _ in range(4)]
    work = [(c, c.load(double), c.resident(faults.launches + 64 + i)) for i, c in enumerate(jams)]
    launches, faults.stalled = faults.launches + len(jams), 1
    for client, handle, x in work:
        client.submit(handle, [x], [x])
    harness.wait_until(lambda: faults.launches == launches, "the first launches")
