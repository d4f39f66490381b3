"""All that is slow and is not timed, done side by side before the first row.

Exports, right answers and warm caches are kept in the folder. Traces and CUDA contexts are not.
"""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import harness

from .clients import Ours, act, become, get_ready
from .crowd import Crowd, mps, mps_control
from .measuring import settle
from .routes import Compiled

SLOWER = 4  # than the patience of a row


def prepare(stage, rows, stack):
    sides = stage.options.sides.split(",")
    names = dict.fromkeys(name for row in rows for cast in row.casts for name in cast.names)
    chores = [chore for problem in stage.problems(names, 1) for chore in problem.chores()]
    casts = {cast for row in rows if "ours" in sides for cast in row.casts if cast.names}
    cold = cold_casts(stage, casts)
    traced = [cast for cast in (cold if stage.options.prepare else casts) if cast.kind is Compiled]
    raced = [row for row in rows if row.peer and "peer" in sides and not stage.options.prepare]
    if chores or traced or raced:
        import_pytorch(stage)
    gc.freeze()

    helpers = Crowd(SLOWER * stage.options.patience)
    helpers.tell(chores)
    for cast in traced:
        start_tracing(stage, cast)
    if raced:
        with stage.attempt("the peers"):
            start_peers(stage, raced, stack)
    for crowd in helpers, *stage.troupes.values():
        with stage.attempt("exporting and tracing"):
            crowd.hear()
    helpers.close()
    stage.say("the models are exported and traced")
    warm_caches(stage, cold)
    for crowd in stage.troupes.values():
        crowd.patience = stage.options.patience


def import_pytorch(stage):
    import torch

    import gpufuse.torch  # noqa: F401
    import networks.exported  # noqa: F401

    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    stage.results["torch"] = torch.__version__
    stage.say("PyTorch is imported")


def start_tracing(stage, cast):
    """Of a pair of workers, the second has no guards on its modules."""
    problems, socket = stage.problems(cast.names, cast.each), stage.socket(cast)
    crowd = stage.troupes[cast] = Crowd(SLOWER * stage.options.patience)
    guards = [True, False] if cast.each == 2 else [True] * len(problems)
    crowd.tell([(become, Compiled, p, socket, guard) for p, guard in zip(problems, guards)])


def start_peers(stage, rows, stack):
    """If this fails, later peers run without MPS, and the table says so."""
    parts = [stage.problems(cast.names, min(cast.each, 12)) for row in rows for cast in row.casts]
    if not all(parts):  # small jobs
        parts.append([None] * min(32, stage.options.clients))
    environment = stack.enter_context(mps()) if stage.device == "cuda" else {}
    stage.peers.environment = environment
    try:
        stage.peers.tell(
            [(get_ready, stage.device, {*own} - {None}) for own in zip_longest(*parts)]
        )
        stage.peers.hear(SLOWER * stage.options.patience)
    except Exception:
        stage.peers.environment = {}
        raise
    if environment:
        stage.results["mps"] = mps_control(environment, command="get_server_list\n").isdigit()
    stage.say("the peers have started")


def stamp(stage, cast):
    """A file that says how many clients the cache was warmed for, and when."""
    return stage.warm_cache(cast).with_suffix(".warm")


def cold_casts(stage, casts):
    """The largest of each name, unless this build has warmed its cache."""
    built = harness.program("gpufused").stat().st_mtime

    def is_warm(cast):
        path, count = stamp(stage, cast), len(stage.problems(cast.names, cast.each))
        return path.exists() and path.stat().st_mtime > built and int(path.read_text()) >= count

    largest = {cast.name: cast for cast in sorted(casts, key=lambda cast: cast.each)}
    return [cast for cast in largest.values() if not is_warm(cast)]


def warm_caches(stage, casts):
    crowds = [stage.troupes.get(cast) or Crowd(SLOWER * stage.options.patience) for cast in casts]
    for cast, crowd in zip(casts, crowds):
        crowd.grow(len(stage.problems(cast.names, cast.each)))
    with ThreadPoolExecutor(max(len(casts), 1)) as threads:
        warmings = [threads.submit(warm, stage, *each) for each in zip(casts, crowds)]
    for cast, crowd, warming in zip(casts, crowds, warmings):
        with stage.attempt(f"warming {cast.name}"):
            warming.result()
        if cast not in stage.troupes:
            crowd.close()


def warm(stage, cast, crowd):
    """With no tuning, and ever fewer clients, for batches of every size. The last of many traced
    workers is left out, so that its first result is still to come."""
    count = len(stage.problems(cast.names, cast.each))
    active = count - (cast in stage.troupes and count > 1)
    for old in stage.folder.glob(f"{stage.warm_cache(cast).stem}.*"):
        old.unlink()
    with stage.daemon(cast, stage.warm_cache(cast), tune="off") as daemon:
        stage.join(cast, crowd, active)
        if cast.kind is not Ours:
            crowd.ask([(act, "beside_direct", 0.4)])
        while active >= len(cast.names):
            settle(crowd, daemon, active)
            active //= 2
    stamp(stage, cast).write_text(str(count))
    stage.say(f"the cache for {cast.name} is warm")
