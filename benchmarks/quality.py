"""Compares the held-out loss with narrow slots to that with float32 ones: `python benchmarks/quality.py`."""

import numpy as np
import tasks
from trainer import SEEDS, cosine, train

import keras_optx as ox

TASKS = {
    "Transformer, text": (tasks.text, 0.003, {}),
    "Convolutional net, images": (tasks.images, 0.01, {}),
    "Embeddings, ratings": (tasks.ratings, 0.003, {"lazy": True}),
}


def main():
    print("| Task | Slots | Held-out loss, by seed | Mean, against float32 |\n|---|---|---|--:|")
    for name, (new_task, rate, arguments) in TASKS.items():
        task, means = new_task(), {}
        for dtype in ("float32", "bfloat16", "8bit"):
            optimizers = (ox.AdamW(cosine(rate, task.steps), slot_dtype=dtype, **arguments) for _ in SEEDS)
            losses = [train(task, optimizer, seed)["test"] for optimizer, seed in zip(optimizers, SEEDS, strict=True)]
            means[dtype], listed = np.mean(losses), ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"| {name} | {dtype} | {listed} | {means[dtype] / means['float32'] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
