"""The rows for programs that reach us through torch.compile or ONNX Runtime."""

import subprocess
import time
from contextlib import suppress

import gpufuse

from .clients import Route, act
from .measuring import peer_traffic, spell, traffic_figures
from .problems import requests


class Compiled(Route):
    """A CPU-only worker, with a module and weights of its own. It traces while no daemon is there,
    and then serves whichever has the socket."""

    def __init__(self, problem, socket, guards_modules):
        import torch

        from gpufuse.torch import backend

        torch.set_grad_enabled(False)
        self.problem, self.socket, self.tensor = problem, socket, torch.from_numpy
        options = {"socket": socket}
        if not guards_modules:
            options["guard_filter_fn"] = torch.compiler.skip_guard_on_all_nn_modules_unsafe
        self.network = torch.compile(problem.network(), backend=backend, options=options)
        example = [self.tensor(x) for x in requests(problem)[-1].values()]
        for tensor in example if problem.is_text else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 1)  # as a second length would, in a new trace
        with suppress(gpufuse.Error):
            self.network(*example)

    def call(self, request):
        return self.network(*map(self.tensor, request.values())).numpy()

    def first_result(self):
        """In seconds: connecting, loading, one job, and its check."""
        start = time.perf_counter()
        super().__init__(self.problem)
        return time.perf_counter() - start


def device_megabytes(stage):
    if stage.device != "cuda":
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command, text=True).split()))


def noted(overheads):
    form = "{more:+,.0f} µs on {direct:,.0f}, {device:+,.0f} of them on the device"
    notes = [f"{name} {form.format(**figures)}" for name, figures in overheads.items()]
    return overheads | {"note": "; ".join(notes)}


def session_overhead(stage, *casts):
    """With no tuning, which would reach the two workloads at different moments."""
    figures, order = {}, (act, "beside_direct", stage.options.seconds)
    for cast in casts:
        with stage.warm_daemon(cast, tune="off"):
            stage.join(cast, stage.ours)
            [figures[cast.names[0]]] = stage.ours.ask([order])
    return noted(figures)


def compiled_overhead(stage, cast):
    crowd, order = stage.troupes[cast], (act, "beside_direct", stage.options.seconds)
    with stage.warm_daemon(cast, tune="off"):
        stage.join(cast, crowd)
        forms = ["guarded", "unguarded"][: len(crowd.members)]
        return noted({form: crowd.ask([order], at)[0] for at, form in enumerate(forms)})


def our_workers(stage, cast):
    """The first worker starts alone, then the one that has never run, and then the others."""
    problems, before = stage.problems(cast.names, cast.each), device_megabytes(stage)
    crowd, start = stage.troupes[cast], (act, "first_result")
    with stage.warm_daemon(cast, publishes=False) as daemon:
        [first], [second] = crowd.ask([start]), crowd.ask([start], len(problems) - 1)
        stage.join(cast, crowd)
        spell(crowd, len(problems), 0.5)
        with stage.profile(daemon) as figures:
            figures |= traffic_figures(crowd, problems, stage.options.seconds)
        held = device_megabytes(stage) - before
    note = f"{held:,} MiB; the second worker's first result in {second:.2f} s"
    figures |= {"first_worker": first, "second_worker": second}
    return figures | {"megabytes": held, "note": note}


def peer_workers(stage):
    """New processes, so that their contexts are counted and no one else's."""
    stage.peers.close()
    before = device_megabytes(stage)
    figures = peer_traffic(stage, ["minilm"], 12)
    held = device_megabytes(stage) - before
    return figures | {"megabytes": held, "note": f"{held:,} MiB"}
