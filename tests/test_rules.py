"""Optimizers that users write."""

import ast
import inspect
import math

import keras
import numpy as np
import pytest
from helpers import ROOT, apply, assert_close, variable

import keras_optx as ox
from keras_optx import rules


def _class_with(rule, **attributes):
    return type("Own", (ox.Optimizer,), {"rule": staticmethod(rule), **attributes})


FUNCTIONS = [
    (lambda x: rules.exp(x) + rules.log(abs(x)) + rules.tanh(x), lambda x: np.exp(x) + np.log(abs(x)) + np.tanh(x)),
    (lambda x: rules.floor(3 * x) + rules.sign(x - 0.5), lambda x: np.floor(3 * x) + np.sign(x - 0.5)),
    (lambda x: abs(x) ** 0.3 + 2**x + x**3 + x**-2, lambda x: abs(x) ** 0.3 + 2**x + x**3 + x**-2),
    (lambda x: ((x > 0) & (x != 2)) + 2 * ((x < -1) | ~(x <= 1)), lambda x: ((x > 0) & (x != 2)) + 2.0 * (abs(x) > 1)),
    (lambda x: x / rules.norm(x / rules.norm(x, 1), math.inf), lambda x: x / (abs(x).max() / abs(x).sum())),
    (lambda x: np.float32(2) * x - rules.row_mean(x), lambda x: 2 * x - x.mean(1, keepdims=True)),
]


def test_the_functions_of_a_rule(lowering):
    x = np.array([[0.5, -0.25, 2.0], [-1.5, 1.0, 0.75]])
    own = _class_with(lambda g, w, state, h: FUNCTIONS[h.which][0](g) * h.size, which=rules.Integer(default=0))
    variables = [variable(np.zeros(x.shape)) for _ in FUNCTIONS]
    optimizer = own(groups=[ox.Group(v, which=i) for i, v in enumerate(variables)])
    apply(optimizer, [x] * len(variables), variables)
    assert optimizer.lowering == lowering
    assert_close(variables, [-6 * expected(x) for _, expected in FUNCTIONS])


@pytest.mark.once
def test_a_hyperparameter_can_be_subtracted_from_a_value():
    own = _class_with(lambda g, w, state, h: g - h.offset, offset=rules.Number(default=0.25))
    apply(own(), [[1.0, 2.0]], [w := variable([0.0, 0.0])])
    assert_close([w], [[-0.75, -1.75]])


class Centred(ox.Optimizer):
    """Uses every kind of slot, and `keras.ops` on matrices."""

    slots = (
        rules.Slot("anchor", initial="weight"),
        rules.Slot("total", initial=2.0, per="variable"),
        rules.Slot("drift", initial="start", without_axis=0),
    )
    defaults = {"learning_rate": 0.1}
    positional = ("pull",)
    pull = rules.Number("[0, 1]", default=0.5)
    start = rules.Number(fixed=True, default=0.25)

    def variable_options(self, variable):
        return {"is_matrix": len(variable.shape) == 2}

    @staticmethod
    def rule(g, w, state, h):
        state.total += rules.norm(g)
        if h.is_matrix:
            state.drift += rules.mean(g, 0)
            g = rules.on_tensors(lambda x: keras.ops.flip(x, 0), g) - state.drift
        return h.learning_rate * (g / state.total + h.pull * (w - state.anchor))


def _centred(w, gradients):
    anchor, total, drift = w, 2.0, 0.25
    for g in gradients:
        total += np.linalg.norm(np.ravel(g))
        if g.ndim == 2:
            drift = drift + g.mean(0)
            g = g[::-1] - drift
        w = w - 0.1 * (g / total + 0.5 * (w - anchor))
    return w


@pytest.mark.exhaustive("jax", "tensorflow")
def test_a_rule_with_every_kind_of_slot_passes_the_check():
    ox.testing.check_optimizer(Centred, _centred)
    assert Centred(0.2, 0.3, 0.4).get_config().items() >= {"pull": 0.3, "weight_decay": 0.4, "start": 0.25}.items()
    assert list(inspect.signature(Centred).parameters)[:3] == ["learning_rate", "pull", "weight_decay"]
    with pytest.raises(ValueError, match=r"`pull` must be in the range \[0, 1\]"):
        Centred(pull=2)


@pytest.mark.only("torch")
def test_the_check_names_what_is_wrong():
    with pytest.raises(AssertionError, match="native lowering, the weights are not as expected"):
        ox.testing.check_optimizer(ox.SGD, lambda w, gradients: w - 0.011 * sum(gradients))
    with pytest.raises(AssertionError, match="not finite"):
        ox.testing.check_optimizer(_class_with(lambda g, w, state, h: g / abs(g)))

    class Forgetful(ox.SGD):
        def get_config(self):
            return {**super().get_config(), "momentum": 0.1}

    with pytest.raises(AssertionError, match="does not resume"):
        ox.testing.check_optimizer(lambda **more: Forgetful(momentum=0.9, **more))


def _assign_elements_to_a_number(g, w, state, h):
    state.total = g


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (lambda g, w, state, h: g if g > 0 else w, r"`where\(condition, a, b\)` in place of `if`"),
        (lambda g, w, state, h: max(g, w), "`minimum` or `maximum`"),
        (lambda g, w, state, h: math.sqrt(g), "functions of `keras_optx.rules`"),
        (lambda g, w, state, h: np.sin(g), "rules.on_tensors"),
        (lambda g, w, state, h: keras.ops.sqrt(g), "in place of those of `math`, NumPy or `keras.ops`"),
        (lambda g, w, state, h: g * g.shape[0], "rules.on_tensors"),
        (lambda g, w, state, h: g * np.ones(2), "its own values and with numbers"),
        (lambda g, w, state, h: None, "must return the step"),
        (lambda g, w, state, h: state.momentum, r"no slot `momentum`. It has: \['total'\]"),
        (lambda g, w, state, h: h.beta, "no hyperparameter `beta`"),
        (_assign_elements_to_a_number, "Reduce its new value with `norm`"),
    ],
)
@pytest.mark.once
def test_a_rule_that_cannot_be_traced_is_told_what_to_write(rule, advice):
    w, optimizer = variable([1.0]), _class_with(rule, slots=[rules.Slot("total", per="variable")])()
    for _ in range(2):
        with pytest.raises(rules.RuleError, match=f"(?s)The rule of Own cannot be traced.*{advice}"):
            apply(optimizer, [[1.0]], [w])
    assert w.numpy() == 1


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"slots": ["momentum"]}, "list of `Slot`s"),
        ({"slots": [rules.Slot("average")]}, "name is taken"),
        ({"slots": [rules.Slot("m"), rules.Slot("m")]}, "name is taken"),
        ({"slots": [rules.Slot("m", initial="l2")]}, "fixed=True"),
        ({"slots": [rules.Slot(f"m{i}") for i in range(33)]}, "limit is 32"),
        ({"learning_rate": rules.Number(default=1)}, "Write `defaults"),
        ({"t": rules.Number(default=1)}, "name is taken"),
        ({"cautious": rules.Flag(default=True)}, "every optimizer has it"),
    ],
)
@pytest.mark.once
def test_bad_declarations_are_refused_with_the_class(attributes, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        _class_with(lambda g, w, state, h: g, **attributes)


@pytest.mark.once
def test_a_hyperparameter_without_a_default_must_be_given():
    def forgetful(self):
        ox.Optimizer.__init__(self)

    for attributes in ({}, {"__init__": forgetful}):
        with pytest.raises(TypeError, match="beta"):
            _class_with(lambda g, w, state, h: g, beta=rules.Number(), **attributes)()


@pytest.mark.once
def test_our_rules_import_only_what_is_public():
    without_a_rule = ("lbfgs", "objective", "batches", "descent", "shared")
    imported = {
        (node.module, alias.name)
        for path in (ROOT / "keras_optx" / "optimizers").glob("*.py")
        if path.stem not in without_a_rule
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_optx")
        for alias in node.names
        if not node.module.startswith("keras_optx.optimizers")
    }
    public = {("keras_optx.rules", name) for name in rules.__all__}
    public |= {
        ("keras_optx", "stacks"),
        ("keras_optx.stacks", "Tensor"),
        ("keras_optx.stacks", "product"),
        ("keras_optx.stacks", "symmetric_product"),
    }
    assert imported - public == {("keras_optx.base.optimizer", "Optimizer"), ("keras_optx.base.wrapper", "Wrapper")}
