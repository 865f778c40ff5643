"""The README's chart."""

import numpy as np

from eingrad.base.plots import saved_figure

SERIES = {
    "eingrad": ("eingrad, untuned", "#1f6fb2"),
    "eager": ("PyTorch eager", "#b9b9b9"),
    "compile": ("torch.compile", "#6e6e6e"),
}


def draw(speeds, hardware, path):
    """`speeds[workload][system]` is relative to the faster of PyTorch's two modes."""
    rows = np.arange(len(speeds))
    with saved_figure(path, (7.5, 1.2 + 0.42 * len(speeds))) as axes:
        for place, (system, (label, colour)) in enumerate(SERIES.items()):
            values = [row.get(system, np.nan) for row in speeds.values()]
            bars = axes.barh(rows + 0.27 * (place - 1), values, 0.26, label=label, color=colour)
            if system == "eingrad":
                axes.bar_label(bars, fmt="%.2fx", padding=3, size=8)
        axes.axvline(1, color="black", linewidth=0.7)
        axes.set(yticks=rows, yticklabels=list(speeds), ylim=(len(speeds) - 0.4, -0.6))
        axes.set_xlabel(f"speed against the faster PyTorch mode ({hardware})", size=9)
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(SERIES))
