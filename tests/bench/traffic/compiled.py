"""The rows for PyTorch programs that reach us through torch.compile."""

import subprocess
import time
from statistics import median

from .clients import Client, Ours, act, become
from .measuring import peer_traffic, settle, traffic_figures

TURNS, CALLS = 9, 50


class Compiled(Client):
    """A CPU-only worker, with a module and weights of its own."""

    def __init__(self, problem, socket, guards_modules=True):
        import torch

        from gpufuse.torch import backend

        def timed_backend(*graph):
            function = backend(*graph, options={"socket": socket})

            def first(*arguments):
                start = time.perf_counter()
                results = function(*arguments)
                self.first_call, self.inner = time.perf_counter() - start, function
                return results

            self.inner = first
            return lambda *arguments: self.inner(*arguments)

        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.compiler.reset()
        self.socket, self.tensor = socket, torch.from_numpy
        unguarded = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
        self.network = torch.compile(
            problem.network(),
            backend=timed_backend,
            dynamic=problem.is_text,
            options=None if guards_modules else unguarded,
        )
        super().__init__(problem)

    def call(self, request):
        return self.network(*map(self.tensor, request.values())).numpy()

    def first_result(self):
        """In seconds, from the end of tracing: connecting, loading, and one job."""
        return self.first_call

    def beside_direct(self):
        """The median times of the longest request, by this route and from the ONNX file."""
        clients, request = (self, Ours(self.problem, self.socket)), self.requests[-1]
        times = [], []
        for _ in range(TURNS):
            for client, own in zip(clients, times):
                for _ in range(CALLS):
                    start = time.perf_counter()
                    client.call(request)
                    own.append(time.perf_counter() - start)
        clients[1].close()
        return [median(own[len(own) // 2 :]) for own in times]


def device_megabytes(stage):
    if stage.device != "cuda":
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command, text=True).split()))


def overhead(stage, name):
    [problem] = problems = stage.problems([name], 1)
    figures, notes = {}, []
    with stage.daemon(problems, stage.folder / f"torch-{name}.db", tune="off") as daemon:
        for form in "guarded", "unguarded":
            stage.ours.ask([(become, Compiled, problem, str(daemon.socket), form == "guarded")])
            [(routed, direct)] = stage.ours.ask([(act, "beside_direct")])
            figures[form] = {"routed": routed * 1e6, "direct": direct * 1e6}
            notes.append(f"{form} {(routed - direct) * 1e6:+,.0f} µs on {direct * 1e6:,.0f}")
    return figures | {"note": "; ".join(notes)}


def our_workers(stage):
    """The second worker starts alone, and the others at once."""
    problems, before = stage.problems(["minilm"], 12), device_megabytes(stage)
    cache = stage.folder / "torch-workers.db"
    with stage.daemon([], cache) as daemon:
        start, report = (become, Compiled, problems[0], str(daemon.socket)), (act, "first_result")
        for started, count in (0, 1), (1, 2), (2, len(problems)):
            stage.ours.ask([report] * started + [start] * (count - started))
        second = stage.ours.ask([report] * 2)[1]
        settle(stage, daemon, len(problems))
        with stage.profile(daemon) as figures:
            figures |= traffic_figures(stage.ours, problems, stage.options.seconds)
        held = device_megabytes(stage) - before
    note = f"{held:,} MiB; the second worker's first result in {second:.2f} s"
    return figures | {"megabytes": held, "second_worker": second, "note": note}


def peer_workers(stage):
    """New processes, so that their contexts are counted and no one else's."""
    stage.peers.close()
    before = device_megabytes(stage)
    figures = peer_traffic(stage, ["minilm"], 12)
    held = device_megabytes(stage) - before
    return figures | {"megabytes": held, "note": f"{held:,} MiB"}
