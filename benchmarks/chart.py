"""Draws docs/performance.png from the tables of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
SHOWN = [
    "lazy Adam / Keras",
    "Adam, 6 tensors, eager / Keras, eager",
    "default Adam, sparse / Keras",
    "AdamW + clip + average, resnet50 / Keras",
    "Adam, resnet50 / Keras",
    "Adam, resnet50, 2 replicas / Keras",
    "Adam, 500 tensors / Keras",
    "fit, mlp, XLA / Keras",
    "fit, transformer / Keras",
    "lazy Adam / PyTorch SparseAdam",
    "AdamW + clip + average, resnet50 / PyTorch",
    "Adam with bfloat16 slots, bert / PyTorch fused",
    "Adam, resnet50 / PyTorch fused",
]


def main():
    rows = [
        line.replace(" †", "").strip("| ").split(" | ") for line in (DOCS / "performance.md").read_text().splitlines()
    ]
    speed_ups = {row[0]: float(row[3]) for row in rows if row[0] in SHOWN}
    figure, axes = plt.subplots(figsize=(9, 4.6), layout="constrained")
    colours = ["C1" if "PyTorch" in label else "C0" for label in SHOWN]
    bars = axes.barh(SHOWN, [speed_ups[label] - 1 for label in SHOWN], left=1, color=colours)
    axes.bar_label(bars, [f"{speed_ups[label]:.3g}x" for label in SHOWN], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 800), xlabel="The peer's time over ours, on 2 CPU cores")
    axes.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=80)


if __name__ == "__main__":
    main()
