"""`recommended(pretrained=backbone)` against a tuned stock AdamW: `python benchmarks/fine_tuning.py [TASK ...]`.

AdamW's rate is searched for each stage in turn, in steps of a factor of 3, until the best has a worse one on each side.
Runs are kept in a file, so the script goes on where it was stopped. A task's name may be cut short.
"""

import argparse
import functools
import os
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "torch")  # It compiles nothing, which would take longer than these runs.

import keras
import numpy as np
from pretrained_tasks import SET_ASIDE, STEPS_PER_EPOCH, TUNED_ON
from tasks import labels
from trainer import SEEDS, Journal, adamw, best_rate, geometric_mean

import keras_optx as ox

TASKS = TUNED_ON | SET_ASIDE
FIRST_RATE_OF_HEAD = 1e-2


class Run:
    """One model, as it goes through the stages of a task."""

    def __init__(self, task, seed):
        keras.utils.set_random_seed(seed)
        self._task, self.losses, self.seconds = task, [], 0.0
        self._model, self.backbone = task.new_model()
        self._data = _data_of(task.data)
        self._training = np.arange(task.held_out, len(self._data[1]))

    def _examples(self, rows):
        return keras.tree.map_structure(lambda part: part[rows], self._data)

    def train(self, optimizer, epochs, callbacks=()):
        size = self._task.batch_size
        count = epochs * STEPS_PER_EPOCH * size
        rows = np.concatenate([np.random.permutation(self._training) for _ in range(count // len(self._training) + 1)])
        x, y = self._examples(rows[:count])
        self._model.compile(optimizer, labels())
        start = time.perf_counter()
        lengths = {"epochs": epochs, "steps_per_epoch": STEPS_PER_EPOCH}
        self._model.fit(x, y, size, **lengths, callbacks=list(callbacks), shuffle=False, verbose=0)
        self.seconds += time.perf_counter() - start
        held_out = self._examples(np.s_[: self._task.held_out])
        self.losses.append(self._model.evaluate(*held_out, 4 * size, verbose=0, return_dict=True)["loss"])

    def in_stages(self, *optimizers_for):
        """Takes as many stages as there are functions, which each get a stage's steps and return its optimizer."""
        task = self._task
        stages = [stage for stage in ((False, task.frozen_epochs), (True, task.epochs)) if stage[1]]
        for optimizer_for, (is_trainable, epochs) in zip(optimizers_for, stages, strict=False):
            if task.frozen_epochs:
                self.backbone.trainable = is_trainable
            self.train(optimizer_for(epochs * STEPS_PER_EPOCH), epochs)
        return {"losses": self.losses, "seconds": self.seconds}


@functools.cache
def _data_of(load):
    return load()


def stock(task, rates, seed):
    return Run(task, seed).in_stages(*(functools.partial(adamw, "linear", rate) for rate in rates))


def ours(task, seed):
    run = Run(task, seed)
    if not task.by_callback:
        return run.in_stages(*2 * [lambda steps: ox.recommended(pretrained=run.backbone)])
    run.backbone.trainable = False
    unfreeze = ox.callbacks.Unfreeze(run.backbone, task.frozen_epochs)
    run.train(ox.recommended(pretrained=run.backbone), task.frozen_epochs + task.epochs, [unfreeze])
    return {"losses": run.losses, "seconds": run.seconds}


class Contest:
    """The runs of one task."""

    def __init__(self, name, journal):
        self._name, self._task, self._journal = name, TASKS[name], journal
        self._seeds = SEEDS[:1] if name.startswith("distilgpt2") else SEEDS[:2]

    def _of_adamw(self, rates, seed=SEEDS[0]):
        key = f"{self._name}, AdamW, rates {' and '.join(f'{rate:g}' for rate in rates)}, seed {seed}"
        return self._journal.result(key, lambda: stock(self._task, rates, seed))

    def tuned(self):
        """AdamW's best rate for each stage, and its runs with those."""
        task, rates = self._task, []
        for first in [FIRST_RATE_OF_HEAD] * bool(task.frozen_epochs and task.epochs) + [task.first_rate]:
            rates.append(best_rate(lambda rate: self._of_adamw([*rates, rate])["losses"][-1], first, 3))
        return rates, [self._of_adamw(rates, seed) for seed in self._seeds]

    def ours(self):
        def run(seed):
            return self._journal.result(f"{self._name}, recommended, seed {seed}", lambda: ours(self._task, seed))

        return list(map(run, self._seeds))

    def time_against_stock(self):
        """From one more run of each, back to back."""

        def measure():
            return ours(self._task, SEEDS[0])["seconds"] / stock(self._task, self.tuned()[0], SEEDS[0])["seconds"]

        return self._journal.result(f"{self._name}, time", measure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of: {'; '.join(TASKS)} (default: all)")
    parser.add_argument("--runs", type=Path, default=Path("fine_tuning.jsonl"), help="where runs are kept")
    arguments = parser.parse_args()
    if not (names := [name for name in TASKS if name.startswith(tuple(arguments.tasks) or "")]):
        parser.error(f"no such task: {', '.join(arguments.tasks)}")
    journal, rows, ratios = Journal(arguments.runs), [], []
    for name in names:
        contest = Contest(name, journal)
        rates, tuned = contest.tuned()
        theirs, own = (np.mean([run["losses"] for run in runs], 0) for runs in (tuned, contest.ours()))
        ratios.append(own[-1] / theirs[-1])
        cells = [name, ", then ".join(f"{rate:.1g}" for rate in rates), f"{theirs[-1]:.3f}"]
        cells += [", then ".join(f"{loss:.3f}" for loss in own), f"{ratios[-1]:.2f}"]
        rows.append(f"| {' | '.join(cells)} | {contest.time_against_stock():.2f} |")
    print("| Task | AdamW's best rate | Its loss | Our loss | Ratio | Time of `fit` |\n|---|--:|--:|--:|--:|--:|")
    print(*rows, f"| Geometric mean | | | | {geometric_mean(ratios):.2f} | |", sep="\n")


if __name__ == "__main__":
    main()
