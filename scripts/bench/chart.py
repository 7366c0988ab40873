"""Draws the ratios that whole.py has saved. It needs Matplotlib, and no GPU."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_LISTED = ("Loops", "Fusions", "Tensor cores")
_RANDOM = {
    "Random shapes": "Loops",
    "Random GEMMs": "bfloat16 GEMMs",
    "Random skinny GEMMs": "Skinny GEMMs",
    "Random float32 GEMMs": "float32 GEMMs",
}
_FASTER, _SLOWER = "#2a7f62", "#c2571a"


def draw(axes: Any, title: str, figures: list[dict[str, Any]]) -> None:
    ratios = [each["speedup"] for each in figures]
    colours = [_FASTER if round(ratio, 2) >= 1 else _SLOWER for ratio in ratios]
    bars = axes.barh([each["name"] for each in figures], [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlim=(0.3, max(2.4, max(ratios) + 0.3)), ylim=(len(figures) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def draw_distribution(axes: Any, groups: dict[str, list[dict[str, Any]]]) -> None:
    for name, figures in groups.items():
        ratios = sorted(each["speedup"] for each in figures)
        percentiles = [100 * (rank + 0.5) / len(ratios) for rank in range(len(ratios))]
        axes.plot(ratios, percentiles, ".", label=f"{name} ({len(ratios)}): worst {ratios[0]:.2f}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title="Random shapes, from worst to best", xlim=(0, 2.4), ylabel="Percent of the cases")
    axes.legend(loc="lower right", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    saved = json.loads(options.figures.read_text())
    page = Figure(figsize=(11, 9), layout="constrained")
    page.suptitle(f"Speedup over the fastest baseline ({saved['machine']})")
    groups = {name: [each for each in saved["figures"] if each["group"] == name] for name in (*_LISTED, *_RANDOM)}
    *panels, last = page.subplots(2, 2).flat
    for axes, name in zip(panels, _LISTED, strict=True):
        draw(axes, name, groups[name])
    draw_distribution(last, {label: groups[name] for name, label in _RANDOM.items()})
    page.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
