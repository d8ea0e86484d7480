"""The arithmetic of docs/maths.md in float64 NumPy, one variable at a time. It shares no code with the package."""

import collections

import numpy as np
from helpers import Sparse
from reference_rules import RULES


def _norm(parts, order=2):
    flat = np.concatenate([np.ravel(part) for part in parts])
    return np.linalg.norm(flat, order) if flat.size else 0.0


class Reference:
    """`groups` is a list of (positions, overrides), and `guards` one of (class name, arguments)."""

    def __init__(self, name, arguments, weights, groups=(), guards=()):
        (self.rule, defaults), self.groups, self.guards = RULES[name], groups, guards
        self.arguments = {**defaults, **arguments}
        rate = self.arguments["learning_rate"]
        self.arguments.setdefault("base_learning_rate", float(rate(0)) if callable(rate) else rate)
        self.weights = [np.array(w, "float64") for w in weights]
        self.averages = [w.copy() for w in self.weights]
        self.first, self.slow = list(self.weights), list(self.weights)
        self.samples = [[] for _ in weights]
        self.numbers = [{} for _ in weights]
        self.slots = [collections.defaultdict(lambda w=w: np.zeros(w.shape)) for w in self.weights]
        self.counts = collections.Counter()
        self.sums, self.touched = {}, {}
        self.calls = self.skipped_steps = self.clipped_steps = 0
        self.grad_norm = None

    def group_of(self, i):
        return next((index for index, (positions, _) in enumerate(self.groups) if i in positions), None)

    def hyperparameters(self, i):
        overrides = {} if self.group_of(i) is None else self.groups[self.group_of(i)][1]
        h = collections.defaultdict(lambda: None, {**self.arguments, **overrides})
        h.update({name: float(value(self.calls)) for name, value in h.items() if callable(value)})
        h["lr"] = h["learning_rate"] * h["lr_multiplier"]
        return h

    def apply(self, gradients):
        steps = self.arguments.get("gradient_accumulation_steps") or 1
        for i, g in enumerate(gradients):
            if g is not None:
                self._add(i, g)
        if (self.calls + 1) % steps == 0:
            present = {i: self.sums[i] / steps for i, g in enumerate(gradients) if g is not None}
            with np.errstate(all="ignore"):
                self._update(present, updates=self.calls // steps + 1)
            self.sums, self.touched = {}, {}
        self.calls += 1

    def _add(self, i, g):
        h, shape = self.hyperparameters(i), self.weights[i].shape
        touched = self.touched.setdefault(i, np.zeros(shape, bool))
        touched[np.asarray(g.indices, int) if isinstance(g, Sparse) and h["lazy"] else ...] = True
        g = g.dense(shape) if isinstance(g, Sparse) else np.asarray(g, "float64")
        self.sums[i] = self.sums.get(i, 0) + g * h["gradient_scale"] / (h["loss_scale_factor"] or 1)

    def _update(self, raw, updates):
        self.grad_norm = _norm(raw.values())
        g, held, self._fired = {}, set(), False
        for i, x in raw.items():
            h = self.hyperparameters(i)
            for limit, size in ((h["clipnorm"], _norm([x])), (h["global_clipnorm"], self.grad_norm)):
                x = x * (limit / max(size, limit)) if limit else x
            g[i] = np.clip(x, -h["clipvalue"], h["clipvalue"]) if h["clipvalue"] else x
        for index, (kind, arguments) in enumerate(self.guards):
            default = "group" if "MomentNorm" in kind else "global"
            key_of = {"global": lambda i: 0, "group": self.group_of, "variable": lambda i: i}
            scope_of = key_of[arguments.get("scope", default)]
            for scope in {scope_of(i) for i in g}:
                self._guard(index, kind, arguments, [i for i in g if scope_of(i) == scope], g, raw, held)
        self.skipped_steps += self._fired
        self.clipped_steps += not self._fired and any(np.any(g[i] != raw[i]) for i in g)
        for i in g.keys() - held:
            self._move(i, g[i], updates)

    def _guard(self, index, kind, arguments, members, g, raw, held):
        order, limit = arguments.get("order", 2), arguments.get("limit")
        limit = float(limit(self.calls)) if callable(limit) else limit
        finite = all(np.isfinite(raw[i]).all() for i in members)
        compared, limits = {i: np.ones(g[i].shape, bool) for i in members}, dict.fromkeys(members, limit)
        if "Moment" in kind:
            decay = arguments.get("decay", 0.999)
            for i in members:
                old = self.slots[i][index]
                if finite:
                    self.slots[i][index] = np.where(self.touched[i], decay * old + (1 - decay) * g[i] ** 2, old)
                    self.counts[i, index] += 1
                n = self.counts[i, index]
                divisor = 1 - decay**n if arguments.get("bias_correction", True) else 1
                limits[i] = arguments.get("factor", 5) * np.sqrt(self.slots[i][index] / divisor)
                compared[i] = (old > 0) & self.touched[i] & (n > arguments.get("after", 100))
            limit = _norm([np.asarray(limits[i])[compared[i]] for i in members], order)
        size = _norm([np.asarray(g[i])[compared[i]] for i in members], order) + 1e-6
        acts = any(compared[i].any() for i in members)
        if kind == "ClipAdaptive":  # No shape in the table has more than three axes.
            for i in members:
                own, size = (np.sqrt(np.sum(x**2, 0 if x.ndim else None)) for x in (self.weights[i], g[i]))
                g[i] = g[i] * np.minimum(1, limit * np.maximum(own, 1e-3) / size)
        elif kind in ("ClipValue", "ClipMoment"):
            g.update({i: np.where(compared[i], np.clip(g[i], -limits[i], limits[i]), g[i]) for i in members})
        elif kind.startswith("Clip"):
            g.update({i: g[i] * min(1, limit / size) for i in members if acts})
        elif (
            not finite
            or (kind == "SkipOnValue" and any((abs(g[i]) >= limit).any() for i in members))
            or (kind == "SkipOnMoment" and any((compared[i] & (abs(g[i]) > limits[i])).any() for i in members))
            or (kind.endswith("Norm") and acts and size > limit)
        ):
            self._fired = True
            if arguments.get("mode") == "gradient":
                g.update({i: np.zeros(g[i].shape) for i in members})
            else:
                held.update(members)

    def _move(self, i, g, updates):
        h, w, slots, touched = self.hyperparameters(i), self.weights[i], self.slots[i], self.touched[i]
        self.counts[i] += 1
        before = dict(slots)
        decay = (h["weight_decay"] or 0) * w * {"scaled": h["lr"], "absolute": 1, "rule": 0}[h["weight_decay_mode"]]
        h.update(first_weight=self.first[i], numbers=self.numbers[i], norm=lambda x: _norm([np.asarray(x)[touched]]))
        step = self.rule(np.asarray(g + (h["l2"] or 0) * w), w - decay, slots, h, self.counts[i]) if w.size else 0
        if h["cautious"]:
            agrees = (step * (g + (h["l2"] or 0) * w) > 0) & touched
            step = step * agrees / max(agrees.sum() / touched.sum(), 1e-3)
        decay = decay + h["numbers"].pop("decay", 0)
        decay = decay * (step * w > -1e-12) if h["cautious_weight_decay"] else decay
        slots.update({name: np.where(touched, new, before.get(name, 0)) for name, new in slots.items()})
        w = np.where(touched, w - h["update_scale"] * (decay + step), w)
        if h["sync_period"] and self.counts[i] % h["sync_period"] == 0:
            w = self.slow[i] = self.slow[i] + h["slow_step_size"] * (w - self.slow[i])
        if h["period"] and self.counts[i] > h["start"] and (self.counts[i] - h["start"]) % h["period"] == 0:
            self.samples[i].append(w)
        if h["use_ema"]:
            mu = h["ema_momentum"] if self.counts[i] > 1 else 0
            mu = min(mu, 1 - self.counts[i] ** (-2 / 3)) if h["ema_warmup"] else mu
            self.averages[i] = mu * self.averages[i] + (1 - mu) * w
            if h["ema_overwrite_frequency"] and updates % h["ema_overwrite_frequency"] == 0:
                w = self.averages[i]
        self.weights[i] = w

    def finalize(self):
        for i, average in enumerate(self.averages):
            if self.hyperparameters(i)["use_ema"]:
                self.weights[i] = average
            elif self.samples[i]:
                self.weights[i] = np.mean(self.samples[i], 0)
