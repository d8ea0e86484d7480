"""`recommended()` against "adam" and a tuned stock AdamW: `python benchmarks/fewer_steps.py [TASK ...]`.

Runs are kept in a file, so the script goes on where it was stopped. Seconds come from short runs that take turns, and
are measured last, so that a machine whose speed drifts treats both sides alike.
"""

import argparse
import functools
import math
import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")  # Where stock Keras is fastest.

import everyday
import keras
import numpy as np
import tasks
from matplotlib import pyplot
from trainer import SCHEDULES, SEEDS, Journal, adamw, best_rate, geometric_mean, train

import keras_optx as ox

LONG = {
    "text": lambda: tasks.text()._replace(batch_size=32, steps=800),
    "images": tasks.images,
    "table": lambda: tasks.table()._replace(steps=1600),
    "code": tasks.code,
    "series": tasks.series,
    "flights": tasks.flights,
    "residual": tasks.residual,
}
SETS = {
    "Everyday, tuned on": {task.__name__: task for task in everyday.TUNED_ON},
    "Everyday, set aside": {task.__name__: task for task in everyday.SET_ASIDE},
    "Long": LONG,
}
TASKS = {name: task for own in SETS.values() for name, task in own.items()}
FIRST_RATES = {"text": 0.005, "table": 0.04, "code": 0.00125, "series": 0.02, "flights": 0.04}  # Otherwise 0.01.
UNTUNED = {"adam": lambda: "adam", "recommended": ox.recommended}
TIMED_EPOCHS, TURNS = 4, 3
PLOTTED = ("hotels", "digits", "weather")


class Contest:
    """The runs of one task."""

    def __init__(self, name, journal):
        self.name, self._journal = name, journal
        self._seeds = SEEDS[:1] if name == "code" else SEEDS  # Each of its runs takes minutes.

    @functools.cached_property
    def _task(self):
        return TASKS[self.name]()

    def _result(self, key, measure):
        return self._journal.result(f"{self.name}, {key}", measure)

    def runs(self, entrant):
        def run(seed):
            return self._result(f"{entrant}, seed {seed}", lambda: train(self._task, UNTUNED[entrant](), seed))

        return list(map(run, self._seeds))

    def _of_adamw(self, schedule, rate, seed=SEEDS[0]):
        def measure():
            return train(self._task, adamw(schedule, rate, self._task.steps), seed)

        return self._result(f"AdamW, {schedule}, rate {rate:g}, seed {seed}", measure)

    def tuned_runs(self):
        """The runs of AdamW at the schedule and the rate that gave the first seed its best validation loss."""

        def loss(schedule, rate):
            losses = self._of_adamw(schedule, rate)["losses"]
            return losses[-1] if self.name in LONG else min(losses)

        rates, rate = {}, FIRST_RATES.get(self.name, 0.01)
        for schedule in SCHEDULES:
            rates[schedule] = rate = best_rate(functools.partial(loss, schedule), rate)
        best = min(rates.items(), key=lambda choice: loss(*choice))
        return [self._of_adamw(*best, seed) for seed in self._seeds]

    @functools.cached_property
    def paces(self):
        """For each entrant, the seconds of its first epoch, which includes compiling, and of each later one."""

        def seconds(entrant, turn):
            def measure():
                keras.backend.clear_session()
                return train(self._task, UNTUNED[entrant](), turn, 2 if self.name in LONG else TIMED_EPOCHS)["seconds"]

            ends = self._result(f"{entrant}, seconds, turn {turn}", measure)
            return ends[0], np.median(np.diff(ends))

        turns = [[seconds(entrant, turn) for entrant in UNTUNED] for turn in range(TURNS)]
        return dict(zip(UNTUNED, np.median(turns, 0), strict=True))

    def seconds(self, entrant, epochs):
        first, later = self.paces[entrant]
        return first + (epochs - 1) * later

    def epochs_to_adams_best(self):
        """For "adam" and for ours, by the mean of the seeds' lowest validation losses so far. Ours may be infinite."""
        stock, ours = (_lowest_so_far(self.runs(entrant)) for entrant in UNTUNED)
        own_best = np.mean([np.argmin(run["losses"]) + 1 for run in self.runs("adam")])
        return own_best, next((epoch for epoch, loss in enumerate(ours, 1) if loss <= stock[-1]), math.inf)

    def figures(self):
        stock, tuned, ours = (
            np.mean([run["test"] for run in runs])
            for runs in (self.runs("adam"), self.tuned_runs(), self.runs("recommended"))
        )
        theirs, own = self.epochs_to_adams_best()
        return {
            "Our loss": ours,
            'Against `"adam"`': ours / stock,
            "Against tuned AdamW": ours / tuned,
            "Time of an epoch": self.paces["recommended"][1] / self.paces["adam"][1],
            "Epochs to Adam's best": own / theirs,
            "Seconds to it": self.seconds("recommended", own) / self.seconds("adam", theirs),
        }


def _lowest_so_far(runs):
    length = max(len(run["losses"]) for run in runs)
    padded = [np.pad(run["losses"], (0, length - len(run["losses"])), "edge") for run in runs]
    return np.minimum.accumulate(padded, 1).mean(0)


def _print_table(contests):
    rows = {name: contest.figures() for name, contest in contests.items()}
    columns = list(next(iter(rows.values())))
    print(f"| Task | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for title, names in SETS.items():
        if own := {name: list(rows[name].values()) for name in names if name in rows}:
            for name, (loss, *ratios) in own.items():
                cells = ("never" if math.isinf(ratio) else f"{ratio:.2f}" for ratio in ratios)
                print(f"| {name} | {loss:.4g} | {' | '.join(cells)} |")
            means = (geometric_mean(ratios[np.isfinite(ratios)]) for ratios in np.array([*own.values()]).T[1:])
            print(f"| **{title}** | | {' | '.join(f'**{mean:.2f}**' for mean in means)} |")


def _plot(contests, path):
    figure, row = pyplot.subplots(1, len(contests), figsize=(3.4 * len(contests), 3), layout="constrained")
    for axes, contest in zip(row, contests, strict=True):
        for entrant, label, colour in zip(UNTUNED, ('"adam"', "ox.recommended()"), ("grey", "C0"), strict=True):
            for number, run in enumerate(contest.runs(entrant)):
                seconds = contest.seconds(entrant, np.arange(len(run["losses"])) + 1)
                axes.semilogy(seconds, run["losses"], colour, linewidth=1.2, label=None if number else label)
        axes.set(title=contest.name.capitalize(), xlabel="Seconds, with compiling", xlim=0)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    row[0].set_ylabel("Validation loss")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of: {', '.join(TASKS)} (default: all)")
    parser.add_argument("--runs", type=Path, default=Path("fewer_steps.jsonl"), help="where runs are kept")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs" / "fewer_steps.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - TASKS.keys():
        parser.error(f"no such task: {', '.join(unknown)}")
    journal = Journal(arguments.runs)
    contests = {name: Contest(name, journal) for name in arguments.tasks or TASKS}
    for contest in contests.values():
        contest.tuned_runs()
        contest.epochs_to_adams_best()
    _print_table(contests)
    if contests.keys() >= set(PLOTTED):
        _plot([contests[name] for name in PLOTTED], arguments.plot)


if __name__ == "__main__":
    main()
