"""The arithmetic of docs/maths.md in float64 NumPy, one variable at a time. It shares no code with the package."""

import collections

import numpy as np
from helpers import HAS_SPARSE, Sparse

COMMON = {
    "weight_decay_mode": "scaled",
    "update_scale": 1,
    "gradient_scale": 1,
    "lr_multiplier": 1,
    "ema_momentum": 0.99,
    "epsilon": 1e-7,
    "momentum_mode": "step",
    "epsilon_mode": "inside",
    "learning_rate": 1e-3,
}
ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon_mode": "outside", "bias_correction": True}
BOUND = {**ADAM, "final_learning_rate": 0.1, "gamma": 1e-3}
DEFAULTS = {
    "SGD": {"learning_rate": 0.01},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adadelta": {"rho": 0.95},
    "RMSprop": {"rho": 0.9},
    "Adam": ADAM,
    "AdamW": {**ADAM, "weight_decay": 0.004},
    "AMSGrad": {**ADAM, "amsgrad": True},
    "LazyAdam": {**ADAM, "lazy": True},
    "AdaBound": BOUND,
    "AMSBound": {**BOUND, "amsgrad": True},
}


def _denominator(v, h):
    return np.sqrt(v + h["epsilon"]) if h["epsilon_mode"] == "inside" else np.sqrt(v) + h["epsilon"]


def _momentum(x, slots, h):
    mu, lr = h["momentum"] or 0, h["lr"]
    if h["momentum_mode"] == "step":
        slots["b"] = mu * slots["b"] + lr * x
        return mu * slots["b"] + lr * x if h["nesterov"] else slots["b"]
    slots["b"] = mu * slots["b"] + x
    return lr * (mu * slots["b"] + x if h["nesterov"] else slots["b"])


def _rule(name, g, s, h, t):
    if name == "SGD":
        return _momentum(g, s, h)
    if name == "Adagrad":
        s["h"] = s["h"] + (np.mean(g**2, axis=tuple(range(1, g.ndim)), keepdims=True) if h["rowwise"] else g**2)
        return h["lr"] * g / _denominator(s["h"] + h["initial_accumulator_value"], h)
    rho = h["rho"]
    if name == "Adadelta":
        s["a"] = rho * s["a"] + (1 - rho) * g**2
        delta = g * np.sqrt(s["b"] + h["epsilon"]) / np.sqrt(s["a"] + h["epsilon"])
        s["b"] = rho * s["b"] + (1 - rho) * delta**2
        return h["lr"] * delta
    if name == "RMSprop":
        s["v"] = rho * s["v"] + (1 - rho) * g**2
        s["a"] = rho * s["a"] + (1 - rho) * g
        return _momentum(g / _denominator(np.maximum(s["v"] - s["a"] ** 2, 0) if h["centered"] else s["v"], h), s, h)
    s["m"] = h["beta_1"] * s["m"] + (1 - h["beta_1"]) * g
    s["v"] = h["beta_2"] * s["v"] + (1 - h["beta_2"]) * g**2
    s["u"] = np.maximum(s["u"], s["v"])
    v = s["u"] if h["amsgrad"] else s["v"]
    c1, c2 = (1 - h["beta_1"] ** t, 1 - h["beta_2"] ** t) if h["bias_correction"] else (1, 1)
    if h["epsilon_mode"] == "corrected":
        rate = h["lr"] / c1 / (np.sqrt(v / c2) + h["epsilon"])
    else:
        rate = h["lr"] * np.sqrt(c2) / c1 / _denominator(v, h)
    if "Bound" in name:
        f = h["final_learning_rate"] * h["lr"] / h["base_learning_rate"]
        rate = np.clip(rate, f * (1 - 1 / (h["gamma"] * t + 1)), f * (1 + 1 / (h["gamma"] * t)))
    return rate * s["m"]


def _norm(parts, order=2):
    flat = np.concatenate([np.ravel(part) for part in parts])
    return np.linalg.norm(flat, order) if flat.size else 0.0


class Reference:
    """`groups` is a list of (positions, overrides), and `guards` one of (class name, arguments)."""

    def __init__(self, name, arguments, weights, groups=(), guards=()):
        self.name, self.groups, self.guards = name, groups, guards
        self.arguments = {**COMMON, **DEFAULTS[name], **arguments}
        rate = self.arguments["learning_rate"]
        self.arguments.setdefault("base_learning_rate", float(rate(0)) if callable(rate) else rate)
        self.weights = [np.array(w, "float64") for w in weights]
        self.averages = [w.copy() for w in self.weights]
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
        touched[np.asarray(g.indices, int) if isinstance(g, Sparse) and h["lazy"] and HAS_SPARSE else ...] = True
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
        if kind in ("ClipValue", "ClipMoment"):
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
        decay = (h["weight_decay"] or 0) * w * (h["lr"] if h["weight_decay_mode"] == "scaled" else 1)
        step = _rule(self.name, np.asarray(g + (h["l2"] or 0) * w), slots, h, self.counts[i]) if w.size else 0
        slots.update({name: np.where(touched, new, before.get(name, 0)) for name, new in slots.items()})
        w = np.where(touched, w - h["update_scale"] * (decay + step), w)
        if h["use_ema"]:
            mu = h["ema_momentum"] if self.counts[i] > 1 else 0
            self.averages[i] = mu * self.averages[i] + (1 - mu) * w
            if h["ema_overwrite_frequency"] and updates % h["ema_overwrite_frequency"] == 0:
                w = self.averages[i]
        self.weights[i] = w

    def finalize(self):
        for i, average in enumerate(self.averages):
            if self.hyperparameters(i)["use_ema"]:
                self.weights[i] = average
