"""Draws the sections that the manual has a plot of, as medians with their quartiles."""

import pathlib
from typing import Any

SECTIONS = ("throughput",)


def draw(results: dict[str, Any], folder: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    folder.mkdir(parents=True, exist_ok=True)
    plt.rcParams.update({"font.size": 9, "text.parse_math": False})
    for section in set(SECTIONS) & set(results):
        comparisons = results[section]["comparisons"]
        bars = [len(each["sides"]) for each in comparisons]
        size = 7, 0.25 * sum(bars) + 0.35 * len(bars)
        figure, rows = plt.subplots(
            len(bars), figsize=size, height_ratios=bars, layout="constrained", squeeze=False
        )
        for axes, comparison in zip(rows[:, 0], comparisons, strict=True):
            names = sorted(comparison["sides"], key=lambda name: name.startswith("jfsm"))
            low, medians, high = (
                [comparison["sides"][name][key] for name in names] for key in ("q1", "median", "q3")
            )
            axes.barh(names, medians, color=["C0" if name.startswith("jfsm") else "0.75" for name in names])
            axes.hlines(names, low, high, color="black", linewidth=1)
            for name, median, end in zip(names, medians, high, strict=True):
                label = f"{median:,.{int(median < 100)}f} {comparison['unit']}"
                axes.annotate(label, (end, name), (4, 0), textcoords="offset points", va="center")
            axes.set(xticks=[], xlim=(0, 1.25 * max(high)))
            axes.set_title(comparison["title"], loc="left", fontsize=9, fontweight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(folder / f"{section}.png", dpi=130)
        plt.close(figure)
