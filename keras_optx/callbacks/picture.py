"""Draws the norms that `LogStats` has kept, with a row for each variable or group and a column for each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_LABELS = 60
_PERCENTILES = (2, 98)  # The ends of the scale. An explosion would otherwise leave the rest one colour.


def draw(names: Sequence[str], steps: Sequence[int], values: np.ndarray, label: str, axes: Any) -> Any:
    """Draws `values`, which are indexed by `[name, step]`, and negative where there is no reading."""
    from matplotlib import colormaps, colors, patches, pyplot

    height = 2 + 0.16 * min(len(names), _MOST_LABELS)
    axes = axes or pyplot.subplots(figsize=(9, height), layout="constrained")[1]
    usual = values[np.isfinite(values) & (values > 0)]
    usual = usual if len(usual) else np.ones(1)
    low, high = np.percentile(usual, _PERCENTILES, method="nearest")
    high = max(high, 10 * low)
    edges = [max(min(2 * steps[0] - steps[min(1, len(steps) - 1)], steps[0] - 1), 0), *steps], range(len(names) + 1)
    shown = np.ma.masked_where(~(values > 0) | np.isinf(values), np.clip(values, low, high))
    mesh = axes.pcolormesh(*edges, shown, norm=colors.LogNorm(low, high), cmap=colormaps["viridis"])
    legend = []
    for where, colour, meaning in ((~np.isfinite(values), "red", "Not finite"), (values == 0, "lightgrey", "Zero")):
        if where.any():
            axes.pcolormesh(*edges, np.ma.masked_where(~where, where), cmap=colors.ListedColormap([colour]))
            legend.append(patches.Patch(color=colour, label=meaning))
    if legend:
        axes.legend(handles=legend, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    rows = range(0, len(names), -(-len(names) // _MOST_LABELS))
    axes.set_yticks(np.add(rows, 0.5), [names[row] for row in rows], fontsize=8, parse_math=False)
    axes.set(xlabel="Step", ylim=(len(names), 0))
    if len(alive := np.flatnonzero(np.isfinite(values).any(0))):  # Little is shown of a run that has died.
        axes.set_xlim(right=steps[min(alive[-1] + alive[-1] // 10 + 1, len(steps) - 1)])
    axes.figure.colorbar(mesh, ax=axes, label=label, extend="both")
    return axes
