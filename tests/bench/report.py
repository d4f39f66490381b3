"""Turns the benchmark's JSON into the tables of docs/performance.md and its chart.

    python3 tests/bench/report.py RESULTS.json...
    python3 tests/bench/report.py serving|generation RESULTS.json...
    python3 tests/bench/report.py models|jit RESULTS.json
    python3 tests/bench/report.py sweep RESULTS.jsonl

Several files of one device are merged, and a later row replaces an earlier one of its name. Every
ratio is taken within one row, so it is still from one run.
"""

import json
import re
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/system"), str(ROOT / "client/python")]

from peers import TITLES  # noqa: E402
from sweep import summary as sweep  # noqa: E402
from traffic import report as serving  # noqa: E402

DOCS = ROOT / "docs"
HEADINGS = {
    "fill": "Fill",
    "memory": "Memory-bound",
    "awkward": "Awkward sizes",
    "matrix": "Matrix products",
    "skinny": "Skinny products",
}
RIVALS = ["eager", "compiled", "autotuned", "xla", "numpy"]
MATRIX_GROUPS = ("matrix", "skinny")


def best_time(row):
    return row["times"].get("tuned") or row["times"]["general"]


def rivals(row):
    """The peers that the targets are set against."""
    return [name for name in RIVALS if name in row["times"]]


def speed(row):
    times = [row["times"][name] for name in rivals(row)]
    return min(times) / best_time(row) if times else None


def roofline(data, row):
    if row["group"] in MATRIX_GROUPS or "copy_rate" not in data:
        return None
    return row["bytes"] / data["copy_rate"] / best_time(row)


def general_share(row):
    return row["times"].get("tuned", 0) / row["times"]["general"] or None


def shown(value, form):
    return "" if value is None else form.format(value)


def row_line(data, row):
    times = " ".join(f"{name} {time:.0f}" for name, time in row["times"].items())
    errors = " ".join(f"{name} {error:.1e}" for name, error in row["errors"].items())
    line = f"{row['name']}: {times} µs{shown(speed(row), ', speed {:.2f}')}"
    line += f"{shown(roofline(data, row), ', {:.0%} of copy')}; error {errors}"
    return "\n          ".join([line, *row["schedules"]])


def table(header, lines, alignment="--:"):
    used = [column for column in zip(header, *lines) if any(column[1:])]
    header, *lines = zip(*used)
    rule = ["---", *[alignment] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def group_table(data, rows):
    header = ["workload", "gpufuse", "untuned", *TITLES.values(), "speed", "of copy rate"]
    header += ["error", "PyTorch's error"]
    lines = []
    for row in rows:
        errors = row["errors"] if row["group"] in MATRIX_GROUPS else {}
        times = [best_time(row), *map(row["times"].get, ["general", *TITLES])]
        lines.append([row["name"], *(shown(time, "{:,.0f}") for time in times)])
        lines[-1] += [shown(speed(row), "{:.2f}×"), shown(roofline(data, row), "{:.0%}")]
        lines[-1].append(shown(errors.get("tuned", errors.get("general")), "{:.1e}"))
        lines[-1].append(shown(errors.get("eager"), "{:.1e}"))
    return table(header, lines)


def summary(rows):
    sentences = []
    if speeds := list(filter(None, map(speed, rows))):
        names = {name for row in rows for name in rivals(row)}
        against = "each row's fastest peer" if len(names) > 1 else TITLES[names.pop()]
        mean = statistics.geometric_mean(speeds)
        sentences.append(
            f"Against {against}: geometric mean {mean:.2f}×, lowest {min(speeds):.2f}×."
        )
    if shares := list(filter(None, map(general_share, rows))):
        mean = statistics.geometric_mean(shares)
        sentences.append(
            f"Untuned kernels reach {mean:.0%} of tuned ones, and {min(shares):.0%} at worst."
        )
    return " ".join(sentences)


def markdown(data):
    parts = [f"{data['device']}, driver {data['driver']}; {data['versions']}. Times are in µs."]
    if "copy_rate" in data:
        parts[0] += f" The copy rate is {data['copy_rate'] / 1e3:,.0f} GB/s."
    for group, heading in HEADINGS.items():
        if rows := [row for row in data["rows"] if row["group"] == group]:
            parts += [f"### {heading}", group_table(data, rows), summary(rows)]
    if data["figures"]:
        parts += ["### Other figures", table(["what", "measured"], data["figures"])]
    return "\n\n".join(filter(None, parts))


def save_chart(draw, data, name):
    import matplotlib.pyplot as plt  # only here: measuring does not need it

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gpufuse", "font.size": 9}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    draw(data, plt).savefig(DOCS / name, metadata={"Date": None})


def draw_speeds(data, plt):
    rows = [row for row in data["rows"] if speed(row)]
    speeds = [speed(row) for row in rows]
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.2 * len(rows)), layout="constrained")
    colours = ["#2a7ab0" if value >= 1 else "#c4553b" for value in speeds]
    bars = axes.barh([row["name"] for row in rows], [v - 1 for v in speeds], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}×" for value in speeds], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(*speeds, 1) / 1.4, max(*speeds, 1) * 1.4), ylim=(len(rows), -1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel(f"gpufuse's speed against the fastest peer on {data['device']}")
    return figure


def read(path):
    return json.loads(Path(path).read_text())


def runs_of(paths):
    runs = list(map(read, paths))
    assert len({run["device"] for run in runs}) == 1, "the results are of different devices"
    return runs, {key: value for run in runs for key, value in run.items()}


def merged_by_name(paths):
    """A row that failed, or was not reached, has no figures of ours."""
    runs, data = runs_of(paths)
    rows = {name: row for run in runs for name, row in run["rows"].items() if "ours" in row}
    return data | {"rows": rows}


def merged(paths):
    runs, data = runs_of(paths)
    data["rows"] = list({row["name"]: row for run in runs for row in run["rows"]}.values())
    data["figures"] = list({name: text for run in runs for name, text in run["figures"]}.items())
    return data


def rewrite(name, text):
    page = DOCS / "performance.md"
    section = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: f"{text}\n", page.read_text()))


def publish_suite(data):
    kind, text = "gpu" if data["on_gpu"] else "cpu", markdown(data)
    if data["on_gpu"] and any(map(speed, data["rows"])):
        save_chart(draw_speeds, data, "performance.svg")
        text = f"![Speed against the fastest peer, for each workload](performance.svg)\n\n{text}"
    rewrite(kind, text)


def publish_serving(data):
    save_chart(serving.draw, data, "serving.svg")
    rewrite("serving", table(serving.HEADER, list(serving.table_lines(data))))
    rewrite("serving notes", table(["row", "measured"], list(serving.note_lines(data)), "---"))


def publish_generation(data):
    from generation.command import line

    header = "| row | gpufuse | torch.compile | speed | target |\n|---|---|---|--:|---|"
    rewrite("generation", "\n".join([header, *(line(*row) for row in data["rows"].items())]))


def publish_models(rows):
    from models import HEADER, line

    rewrite("models", "\n".join([HEADER, *(line(*row) for row in rows.items())]))


def publish_jit(data):
    from jitted import report

    figures = "".join(f"\n- {figure}" for figure in data["figures"])
    rewrite("jit", f"{report(data['times'])}{figures}")


def publish_sweep(records):
    rewrite("sweep", "\n\n".join(table(*each) for each in sweep.tables(records)))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serving", *paths]:
            publish_serving(merged_by_name(paths))
        case ["generation", *paths]:
            publish_generation(merged_by_name(paths))
        case ["models", path]:
            publish_models(read(path))
        case ["jit", path]:
            publish_jit(read(path))
        case ["sweep", path]:
            publish_sweep([json.loads(line) for line in Path(path).read_text().splitlines()])
        case paths:
            publish_suite(merged(paths))
