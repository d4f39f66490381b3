"""What one member of a crowd does: it becomes a client of either side, and sends requests."""

import functools
import json
import os
import subprocess
import time
from contextlib import closing
from statistics import median

import numpy as np

import gpufuse
import harness

from .problems import requests, sentences

BUCKET = 16  # tokens
CHECKED = 16  # answers of each spell, in each process
current = {}


def become(kind, *arguments):
    leave()
    current["client"] = kind(*arguments)


def act(method, *arguments):
    return getattr(current["client"], method)(*arguments)


def leave():
    if client := current.pop("client", None):
        client.close()


def sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


class Client:
    """One request at a time, from the host's memory to the host's memory."""

    def __init__(self, problem, indices=None):
        self.problem, self.requests = problem, requests(problem)
        self.indices = indices or range(len(self.requests))
        problem.check(self.indices[-1], self.call(self.requests[self.indices[-1]]))

    def spell(self, start, seconds, seed):
        """When each request ended, and how long it took. Some answers are checked afterwards."""
        order = np.random.default_rng(seed).choice(self.indices, 4096).tolist()
        ends, times, kept, now = [], [], [], time.monotonic
        sleep_until(start)
        while (began := now() - start) < seconds or not ends:
            index = order[len(ends) % len(order)]
            result = self.call(self.requests[index])
            ends.append(now() - start)
            times.append(ends[-1] - began)
            if began >= len(kept) * seconds / CHECKED:
                kept.append((index, result.copy()))
        sleep_until(start + seconds + 0.05)
        for index, result in kept:
            self.problem.check(index, result)
        return np.array(ends), np.array(times)

    def close(self):
        pass


class Ours(Client):
    def __init__(self, problem, socket, label=None):
        self.connection = gpufuse.connect(socket, label=label)
        self.model = self.connection.load(f"@{problem.name}")
        super().__init__(problem)

    def call(self, request):
        return self.model.run(request)["result"]

    def close(self):
        self.connection.close()

    def timed(self, index):
        start = time.perf_counter()
        result = self.call(self.requests[index])
        seconds = time.perf_counter() - start
        self.problem.check(index, result)
        return seconds

    def new_lengths(self):
        """The median times of a first job and of a repeat, over the last doubling of lengths."""
        count = len(self.requests)
        new = range(count - self.problem.tokens // 2, count - 5)
        for known in range(count - 5, count):  # of every grain
            self.timed(known)
        deadline = time.monotonic() + 10
        while self.connection.status()["background_tunings"] and time.monotonic() < deadline:
            time.sleep(0.02)
        turns = [[self.timed(index) for _ in range(3)] for index in new]
        return median(turn[0] for turn in turns), median(turn[2] for turn in turns)

    def visit(self, shapes):
        for shape in shapes:
            assert np.isfinite(self.call(sentences(*shape))[-1, -1]).all()

    def build(self, batches, lengths):
        ranges = dict(zip(self.model.inputs[0].shape, (batches, lengths)))
        self.model.publish(f"built for {batches}", ranges)


def by_turns(calls, requests, seconds):
    """In µs, the median time of the direct call, and of what the other takes beyond it."""
    turns, end = [], time.monotonic() + seconds
    while len(turns) < 2 * len(requests) or time.monotonic() < end:
        for request in requests:
            times = {}
            for call in calls[:: 1 if len(turns) // len(requests) % 2 else -1]:
                start = time.perf_counter()
                call(request)
                times[call] = (time.perf_counter() - start) * 1e6
            turns.append([times[call] for call in calls])
    return {"direct": np.median(turns, 0)[0], "more": np.median(np.diff(turns))}


class Route(Client):
    """A way in through a framework."""

    def beside_direct(self, seconds):
        """A route's graph is not the file's, so `device` is the part of `more` that jobs took."""
        with closing(Ours(self.problem, self.socket, "direct")) as direct:
            calls = [direct.call, self.call]
            some = self.requests[:: -max(len(self.requests) // 4, 1)][:4]
            by_turns(calls, some, seconds / 4)
            harness.await_builds(direct.connection)
            before = usage(direct.connection)
            figures = by_turns(calls, some, seconds)
            (jobs, time_direct), (own_jobs, time_own) = usage(direct.connection) - before
        assert own_jobs == jobs, f"{jobs} calls were {own_jobs} jobs"
        return figures | {"device": (time_own - time_direct) / jobs}


def usage(connection):
    """The jobs and device time of this process's direct connection, and of its others."""
    sums = np.zeros((2, 2), int)
    for each in connection.status()["connections"]:
        if each["pid"] == os.getpid():
            sums[int(each["label"] != "direct")] += each["jobs"], each["device_us"]
    return sums


class Session(Route):
    def __init__(self, problem, socket):
        from gpufuse.onnxruntime import InferenceSession

        self.socket = socket
        self.session = InferenceSession(problem.path.read_text(), socket=socket)
        super().__init__(problem)

    def call(self, request):
        return self.session.run(["result"], request)[0]

    def close(self):
        del self.session


class Neighbour:
    """Starts a model from nothing, and then has it tuned. Each returns how long it took."""

    def __init__(self, problem, socket):
        self.problem, self.socket, self.tuner = problem, socket, None
        self.connection = gpufuse.connect(socket)

    def cold_start(self, start):
        sleep_until(start)
        self.model = self.connection.load(self.problem.path.read_text())
        self.problem.check(0, self.model.run(requests(self.problem)[0])["result"])
        return time.monotonic() - start

    def tuning(self, start):
        """It would outlast the spell, so the tuning is left to gpufusectl."""
        command = [harness.program("gpufusectl"), "tune", self.problem.path.read_text()]
        command += ["--dim", "batch=2", "--socket", self.socket]
        sleep_until(start)
        self.tuner = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        return np.inf

    def close(self):
        self.connection.close()
        if self.tuner:
            status = self.tuner.poll()
            self.tuner.kill()
            self.tuner.wait()
            assert not status, "the tuning failed"


class OursSmall:
    """A bench-client, which checks every result."""

    def __init__(self, socket, seconds):
        command = [harness.program("bench-client"), socket, str(seconds)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process.stdout.readline()

    def figures(self, start):
        sleep_until(start)
        return json.loads(self.process.communicate()[0])

    def close(self):
        self.process.kill()
        self.process.wait()


class Replay:
    """A function between pinned arrays: on a GPU, one CUDA graph that includes the copies."""

    def __init__(self, function, examples, device):
        import torch

        def pinned(tensor):
            host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=device == "cuda")
            return host.copy_(tensor)

        def compute():
            given = [x.to(device, non_blocking=True) for x in inputs]
            last = torch.channels_last
            return function(*(x.to(memory_format=last) if x.ndim == 4 else x for x in given))

        inputs = [pinned(torch.from_numpy(x)) for x in examples]
        self.stream = stream_of(device)
        output = pinned(compute())
        self.inputs, self.output = [x.numpy() for x in inputs], output.numpy()
        self.launch = lambda: output.copy_(compute(), non_blocking=True)
        if device == "cuda":
            self.launch()
            self.stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            self.launch()
            graph.capture_end()
            self.launch, self.captured = graph.replay, (self.launch, inputs)

    def __call__(self):
        self.launch()
        if self.stream:
            self.stream.synchronize()
        return self.output


@functools.cache
def stream_of(device):
    """The default stream cannot be captured."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    if device == "cuda":
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        torch.zeros(1, device=device)
        return stream
    return None


@functools.cache
def resident(problem, device):
    """The network, after a call that loads the libraries. No row has that call's batch, so cuDNN
    has yet to choose the kernels that are timed."""
    import torch

    stream_of(device)
    network = problem.network().to(device, memory_format=torch.channels_last)
    given = [torch.from_numpy(x.repeat(2, 0)).to(device) for x in requests(problem)[0].values()]
    network(*given).cpu()
    return network


def get_ready(device, problems):
    stream_of(device)
    for problem in problems:
        resident(problem, device)


@functools.cache
def replays(problem, device, batch):
    """By length, or under None for a picture."""
    network = resident(problem, device)
    if not problem.is_text:
        return {None: Replay(network, requests(problem)[0].values(), device)}
    lengths = range(BUCKET, problem.tokens + BUCKET, BUCKET)
    lengths = lengths if batch == 1 else lengths[-1:]
    examples = {length: sentences(batch, length) for length in lengths}
    for example in examples.values():
        example["attention_mask"][:, -1] = 0  # or the warm-up would leave out the mask's kernels
    return {n: Replay(network, example.values(), device) for n, example in examples.items()}


class PyTorch(Client):
    """Pads a sentence to its bucket. A batch is of the longest sentences."""

    def __init__(self, problem, device, batch=1):
        self.replays = replays(problem, device, batch)
        super().__init__(problem, [len(requests(problem)) - 1] if batch > 1 else None)

    def call(self, request):
        if replay := self.replays.get(None):
            replay.inputs[0][...] = request["pixel_values"]
            return replay()
        length = request["input_ids"].shape[1]
        replay = self.replays[-(-length // BUCKET) * BUCKET]
        tokens, mask = replay.inputs
        tokens[:, :length] = request["input_ids"]
        mask[:, :length], mask[:, length:] = 1, 0
        return replay()[:, :length]


class PyTorchSmall:
    def __init__(self, device, seconds):
        import torch

        stream_of(device)
        gelu, x, bias = torch.nn.functional.gelu, torch.randn(4096), torch.randn(4096)
        self.seconds, self.x, resident = seconds, x.numpy(), bias.to(device)
        self.replay = Replay(lambda x: gelu(x + resident), [self.x * 0], device)
        self.replay.inputs[0][...] = self.x
        np.testing.assert_allclose(self.replay(), gelu((x + bias).double()).numpy(), atol=1e-5)

    def figures(self, start):
        sleep_until(start)
        replay, moments = self.replay, [time.monotonic()]
        while moments[-1] < start + self.seconds:
            replay.inputs[0][...] = self.x
            replay()
            moments.append(time.monotonic())
        middle, tail = np.percentile(np.diff(moments) * 1e6, [50, 99])
        return {"rate": (len(moments) - 1) / self.seconds, "median": middle, "p99": tail}

    def close(self):
        pass
