"""A bar chart of several engines on several pieces of work."""

from pathlib import Path

from matplotlib import pyplot

COLOURS = ["#d1495b", "#5c677d", "#2e86ab", "#a9b4c2"]


def draw(rows: dict[str, dict[str, float]], title: str, path: Path) -> None:
    engines = list(next(iter(rows.values())))
    height = 0.8 / len(engines)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure, axes = pyplot.subplots(figsize=(8, 0.65 * len(rows)), layout="constrained")
        for index, engine in enumerate(engines):
            bars = {at + index * height: row[engine] for at, row in enumerate(rows.values()) if engine in row}
            drawn = axes.barh(list(bars), list(bars.values()), height, label=engine, color=COLOURS[index])
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=7)
        axes.set_yticks([at + 0.4 - height / 2 for at in range(len(rows))], list(rows))
        axes.invert_yaxis()
        axes.set_xlabel(title)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
        figure.savefig(path, metadata={"Date": None})
