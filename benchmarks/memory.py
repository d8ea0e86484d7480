"""Prints what a step allocates beyond the model and its slots. It needs TensorFlow and Linux."""

import gc
import re
from pathlib import Path

import keras
import numpy as np
import steps
from workloads import SHAPES, skewed_ids

import keras_optx as ox

TABLE_RECIPES = {
    "Adam": ox.Adam,
    "LazyAdam": ox.LazyAdam,
    "LazyAdam, 8bit slots": lambda: ox.LazyAdam(slot_dtype="8bit"),
    "LazyAdam, accumulating": lambda: ox.LazyAdam(gradient_accumulation_steps=2),
    "LazyAdam, loss scaling": lambda: ox.LossScaleOptimizer(ox.LazyAdam()),
}


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")


def report(label, step, count):
    for _ in range(4 + count // 20):
        step()
    reset_peak()
    before = mebibytes("VmRSS")
    for _ in range(count):
        step()
    print(f"| {label} | {count} | {mebibytes('VmHWM') - before:.1f} |", flush=True)


def table_step(optimizer, **how):
    table = keras.layers.Embedding(*SHAPES["sparse"][0], embeddings_initializer="ones")
    model = keras.Sequential([keras.Input((16,), dtype="int64"), table, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **how)
    ids = skewed_ids(0).reshape(-1, 16)
    return lambda: model.train_on_batch(ids, np.ones(len(ids)))


def short_life():
    """Long enough for an eager loop to trace its step."""
    variables, optimizer = [keras.Variable(np.zeros(1 << 16, "float32"), name="w")], ox.Adam()
    for _ in range(22):
        optimizer.apply([keras.ops.ones(1 << 16)], variables)
    del variables, optimizer
    gc.collect()


def migration():
    variables, stock = [keras.Variable(np.zeros(1 << 16, "float32"), name="w")], keras.optimizers.Adam(name="adam")
    stock.build(variables)
    ours = ox.from_keras(stock)
    ours.slot_dtype = "8bit"
    ours.apply([keras.ops.ones(1 << 16)], variables)
    del variables, stock, ours
    gc.collect()


def main():
    print("| Step | Steps | Peak above the start, MiB |\n|---|--:|--:|")
    for mode in ("graph", "eager", "xla"):
        for name, recipe in (("AdamW + clip + average", "full"), ("Adam with 8bit slots", "8bit-slots")):
            report(f"{name}, 6 tensors, {mode}", steps.keras_step("tiny", recipe, "optx", mode), 100_000)
    gc.freeze()  # So that collecting after each one is quick.
    report("Creating, stepping and dropping an Adam with 0.5 MiB of slots", short_life, 1000)
    report("Taking over such an Adam from Keras, in 8 bits", migration, 1000)
    report("AdamW + clip + average, bert", steps.keras_step("bert", "full", "optx", "graph"), 10)
    for name, make in TABLE_RECIPES.items():
        for mode, how in (("graph", {}), ("eager", {"run_eagerly": True}), ("XLA", {"jit_compile": True})):
            report(f"{name}, 244 MiB table, {mode}", table_step(make(), **how), 10)


if __name__ == "__main__":
    main()
