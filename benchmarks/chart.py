"""Draws docs/performance.png from the tables of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
from run import BACKENDS

DOCS = Path(__file__).resolve().parent.parent / "docs"
FITS = [
    *(f"fit, distilgpt2, {backend} / Keras" for backend in BACKENDS.values()),
    *(f"fit, recommender, lazy, {backend} / Keras" for backend in BACKENDS.values()),
    "fit, transformer / Keras",
]
STEPS = [
    "lazy Adam / Keras",
    "Adam, 6 tensors, eager / Keras, eager",
    "AdamW + clip + average, resnet50 / Keras",
    "Adam, resnet50 / Keras",
    "lazy Adam / PyTorch SparseAdam",
    "AdamW + clip + average, resnet50 / PyTorch",
    "Adam, resnet50 / PyTorch fused",
    "Adafactor, resnet50, JAX / Keras",
]


def speed_ups():
    rows = [line.strip("| ").split(" | ") for line in (DOCS / "performance.md").read_text().splitlines()]
    pretrained = {f"fit, distilgpt2, {row[0]} / Keras": row[4] for row in rows if row[1:3] == ["Whole", "Ours"]}
    return pretrained | {row[0]: row[3] for row in rows if row[0] in FITS + STEPS}


def main():
    figure, panels = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
    known = speed_ups()
    for axes, title, labels in zip(panels, ("Whole training", "The step alone"), (FITS, STEPS), strict=True):
        ratios = [float(known[label]) for label in labels]
        colours = ["C1" if "/ PyTorch" in label else "C0" for label in labels]
        bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlim=(0.3, 600))
        axes.invert_yaxis()
    panels[-1].set_xlabel("The peer's time over ours, on 2 CPU cores")
    figure.savefig(DOCS / "performance.png", dpi=80)


if __name__ == "__main__":
    main()
