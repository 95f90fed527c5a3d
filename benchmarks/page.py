"""Writes measured rows into docs/performance.md, and draws its chart from the page's tables."""

import re
from pathlib import Path

lazy from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = [
    "| Job | downslope | First call | Peer | Its time | Ratio | Aim |",
    "|---|--:|--:|---|--:|--:|--:|",
]
_TABLE = r"<!-- {} -->\n(.*?)<!-- end -->"


def write(topic, rows):
    table = "\n".join([f"<!-- {topic} -->", *HEADER, *map(str, rows), "<!-- end -->"])
    text = re.sub(_TABLE.format(topic), lambda _: table, PAGE.read_text("utf-8"), flags=re.S)
    PAGE.write_text(text, "utf-8")
    draw(text)


def draw(text):
    tables = re.findall(_TABLE.format(r"(?!end|scale)(\w+)"), text, flags=re.S)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for height, (_, table) in enumerate(tables):
        ratios = [float(x.split("|")[-3].strip(" *x")) for x in table.splitlines()[len(HEADER) :]]
        spread = [height + 0.5 * (i * 0.618 % 1 - 0.5) for i in range(len(ratios))]
        colours = ["#0072B2" if ratio >= 1 else "#D55E00" for ratio in ratios]
        axes.scatter(ratios, spread, 16, colours, alpha=0.8, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Times as fast as the peer (a dot for each job)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(tables)), [topic for topic, _ in tables])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.parent / "images" / "performance.png", dpi=100)
