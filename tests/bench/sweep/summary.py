"""The sweep's results as text. A record has each contender's times, in order, and its error."""

from statistics import geometric_mean, median

OURS = ["untuned", "tuned"]
SLOWEST = 15
APART = ["network", "landmark"]  # families that are shown row by row, and are not among the graphs
LEAST_SPEED = 0.6  # of a graph that the manual need not name


def best_peer(record):
    peers = [name for name in record["times"] if name not in OURS]
    return min(peers, key=lambda name: median(record["times"][name]), default=None)


def speed(record, ours):
    times, peer = record["times"], best_peer(record)
    return median(times[peer]) / median(times[ours]) if peer and ours in times else None


def is_imprecise(record):
    errors = record["errors"]
    limit = 2 * errors.get("eager", 1) + 1e-15
    return any(errors.get(ours, 0) > limit for ours in OURS)


def line(record):
    times, errors, peer = record["times"], record["errors"], best_peer(record)
    cells = [f"{record['name']} {record.get('sizes', '')}"]
    for ours in filter(times.get, OURS):
        ratio = f" {speed(record, ours):.2f}×" if peer else ""
        cells.append(f"{ours} {median(times[ours]):,.0f} µs{ratio}")
    if peer:
        spread = f"{times[peer][0]:,.0f} to {times[peer][-1]:,.0f}"
        cells.append(f"{peer} {median(times[peer]):,.0f} µs ({spread})")
    if shown := [name for name in [*OURS, "eager"] if name in errors]:
        cells.append("errors " + " / ".join(f"{errors[name]:.0e}" for name in shown))
    return "; ".join(cells + [f"FAILED {failure}" for failure in record["failures"]])


def means(title, records):
    cells = []
    for ours in OURS:
        if speeds := list(filter(None, (speed(record, ours) for record in records))):
            mean, least = geometric_mean(speeds), min(speeds)
            cells.append(f"{ours} {mean:.2f}× over {len(speeds)}, least {least:.2f}×")
    return f"{title}: {'; '.join(cells) or 'no speeds'}"


def by_family(records):
    families = {}
    for record in records:
        families.setdefault(record["name"].partition(".")[0], []).append(record)
    return families


def graphs_of(records):
    return [record for record in records if record["name"].partition(".")[0] not in APART]


def best_speed(record):
    return speed(record, "tuned") or speed(record, "untuned")


def mean_cells(records, ours):
    speeds = list(filter(None, (speed(record, ours) for record in records)))
    return [
        str(len(speeds)),
        *(f"{f(speeds):.2f}×" if speeds else "" for f in (geometric_mean, min)),
    ]


def tables(records):
    """Headers and lines: for the families, and then row by row."""
    timed = [record for record in records if speed(record, "untuned")]
    families = by_family(timed)
    networks, landmarks = (families.pop(family, []) for family in APART)
    graphs = graphs_of(timed)
    groups = [*sorted(families.items()), ("**all graphs**", graphs), ("**networks**", networks)]
    lines = []
    for name, members in groups:
        cells = [cell for ours in reversed(OURS) for cell in mean_cells(members, ours)]
        lines += [[name, *cells]] if members else []
    yield ["family", "rows", "tuned", "least", "rows", "untuned", "least"], lines

    slow = [record for record in graphs if best_speed(record) < LEAST_SPEED]
    lines = []
    for record in networks + landmarks + sorted(slow, key=best_speed):
        times, peer = record["times"], best_peer(record)
        spread = f"{median(times[peer]):,.0f} ({times[peer][0]:,.0f} to {times[peer][-1]:,.0f})"
        own = [f"{median(times[ours]):,.0f}" if ours in times else "" for ours in reversed(OURS)]
        title = f"`{record['name']}` {record['sizes'].split()[0]}"
        lines.append([title, *own, f"{peer} {spread}", f"{best_speed(record):.2f}×"])
    yield ["row", "tuned, µs", "untuned", "fastest peer", "speed"], lines


def text(records):
    families = by_family(records)
    timed = [record for record in records if speed(record, "untuned")]
    timed.sort(key=best_speed)
    return "\n".join(
        [
            ", ".join({record["device"] for record in timed}),
            "The slowest:",
            *map(line, timed[:SLOWEST]),
            "Errors over twice eager's: "
            + ", ".join(r["name"] for r in records if is_imprecise(r)),
            "Failures: " + ", ".join(record["name"] for record in records if record["failures"]),
            *(means(family, members) for family, members in sorted(families.items())),
            means("all graphs", graphs_of(records)),
        ]
    )
