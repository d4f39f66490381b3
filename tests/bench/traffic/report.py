"""The serving rows' results, as a table and a chart."""

TITLES = {
    "resnet50-12": "ResNet-50, 12 processes",
    "four": "four models, 3 processes each",
    "minilm-12": "MiniLM, 12 processes",
    "torch-12": "the same, through torch.compile",
    "minilm-64": "MiniLM, 64 processes\n(peer: one, handed batches of 32)",
    "minilm-1": "MiniLM, 1 process",
    "small": "a 16 KiB job, up to 32 processes",
}


def races(data):
    """The rows that have a rate on both sides."""
    rows = {name: data["rows"].get(name, {}) for name in TITLES}
    return {name: (row["ours"], row["peer"]) for name, row in rows.items() if len(row) == 2}


def table_lines(data):
    for name, sides in races(data).items():
        cells = [f"`{name}`"]
        for side in sides:
            cells += [
                f"{side['rate']:,.0f}",
                f"{side['median'] / 1e3:.2f} / {side['p99'] / 1e3:.2f}",
            ]
        batch = sides[0].get("profile", {}).get("batch_size")
        yield [*cells, f"{sides[0]['rate'] / sides[1]['rate']:.2f}×", str(batch or "")]


def note_lines(data):
    for name, row in data["rows"].items():
        if note := row["ours"].get("note"):
            peers = row.get("peer", {}).get("note")
            yield [f"`{name}`", f"{note}. PyTorch: {peers}" if peers else note]


HEADER = ["row", "gpufuse, a second", "ms", "PyTorch under MPS, a second", "ms", "speed"]
HEADER += ["jobs in a batch"]


def draw(data, plt):
    rows = races(data)
    figure, axes = plt.subplots(figsize=(7.5, 1.1 + 0.42 * len(rows)), layout="constrained")
    for side, (label, colour) in enumerate([("gpufuse", "#2a7ab0"), ("PyTorch under MPS", "#aaa")]):
        places = [i + 0.38 * side - 0.19 for i in range(len(rows))]
        shares = [sides[side]["rate"] / sides[1]["rate"] for sides in rows.values()]
        bars = axes.barh(places, shares, 0.36, color=colour, label=label)
        axes.bar_label(bars, [f"{sides[side]['rate']:,.0f}" for sides in rows.values()], padding=3)
    axes.set_yticks(range(len(rows)), [TITLES[name] for name in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel(f"requests a second on an {data['device']}, relative to the peer")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure
