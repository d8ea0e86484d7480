"""Other libraries' recipes against trajectories recorded from those libraries."""

import inspect
import json

import keras
import numpy as np
import pytest
import table
from helpers import OWN_LOWERING, TESTS, Sparse, apply, assert_close, variable

import keras_optx as ox
from keras_optx.compat import chainer, ding, hetu, mxnet, torch


def _golden(name):
    return json.loads((TESTS / "compat" / "golden" / f"{name}.json").read_text())


STREAMS = _golden("inputs")
CASES = [
    pytest.param(library, case, id=f"{library}-{case['id']}")
    for library in ox.compat.__all__
    for case in _golden(library)["cases"]
]


def _follow(library, case, dtype, tolerance):
    arguments = {name: float(value) if value == "inf" else value for name, value in case["args"].items()}
    if inner := arguments.get("optimizer"):
        arguments["optimizer"] = getattr(keras.optimizers, inner["factory"])(**inner["args"])
    module, is_named = getattr(ox.compat, library), library == "mxnet"
    optimizer = (
        module.create(case["factory"], **arguments) if is_named else getattr(module, case["factory"])(**arguments)
    )
    return _check_trajectory(optimizer, case, dtype, tolerance)


def _check_trajectory(optimizer, case, dtype, tolerance):
    stream = STREAMS[case["inputs"]]
    variables, checked = [variable(weight, dtype) for weight in stream["weights"]], 0
    for index, step in enumerate(stream["gradients"]):
        if str(index) in case.get("learning_rate_at", {}):
            optimizer.learning_rate = case["learning_rate_at"][str(index)]
        apply(optimizer, [Sparse(**g) if isinstance(g, dict) else g for g in step], variables)
        if expected := case["expected"].get(str(index + 1)):
            shaped = [np.reshape(flat, v.shape) for flat, v in zip(expected, variables, strict=True)]
            assert_close(variables, shaped, tolerance, tolerance)
            checked += 1
    assert checked == len(case["expected"])
    return optimizer


@pytest.mark.parametrize("lowering", OWN_LOWERING, indirect=True)
@pytest.mark.parametrize(("library", "case"), CASES)
@pytest.mark.sampled(4)
def test_golden_trajectory(library, case, lowering, table_size):
    assert _follow(library, case, "float32", 1e-5).lowering == lowering
    if lowering == "plain":  # Which has nothing to compile.
        _follow(library, case, "float64", 1e-5 if library in ("mxnet", "tfa") else 1e-8)


@pytest.mark.once
@pytest.mark.parametrize("case", _golden("tfa_arguments")["cases"], ids=lambda case: case["id"])
def test_addons_takes_the_arguments_and_the_configs_of_keras_2(case):
    made = getattr(ox.compat.tfa, case["factory"])(*case["positional"], **case["args"])
    assert ("mine" in case["positional"]) == (made.name == "mine")
    for optimizer in (made, ox.deserialize(ox.serialize(made)), *map(ox.get, case["configs"])):
        _check_trajectory(optimizer, case, "float32", 2e-5)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", {"maximize": True, "momentum": 0.5, "weight_decay": 0.1, "foreach": False}),
        ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.3, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.5}),
        ("SGD", {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1}),
        ("NAdam", {"weight_decay": 0.1, "eps": 0.01}),
        ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.5}),
        ("RAdam", {"weight_decay": 0.1, "eps": 0.01}),
        ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.5, 0.9)}),
        ("Adamax", {"weight_decay": 0.1, "eps": 0.1, "betas": (0.5, 0.7)}),
        ("Adafactor", {}),
        ("Adafactor", {"weight_decay": 0.5, "eps": (0.7, 0.1), "d": 1.2, "beta2_decay": -0.5, "maximize": True}),
        ("Muon", {}),
        ("Muon", {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "momentum": 0.5, "ns_steps": 3}),
    ],
)
def test_rarer_recipes_and_arguments_match_pytorch(name, arguments, lowering):
    import torch as pytorch

    weights, gradients = table.stream([(9, 4), (4, 6), *[(3,), (2, 3, 4)] * (name != "Muon")])
    theirs, ours = [pytorch.tensor(w, requires_grad=True) for w in weights], [variable(w) for w in weights]
    peer = getattr(pytorch.optim, name)(theirs, lr=0.1, **arguments)
    optimizer = getattr(torch, name)(lr=0.1, **arguments)
    for step in gradients:
        for weight, gradient in zip(theirs, step, strict=True):
            weight.grad = pytorch.tensor(gradient)
        peer.step()
        apply(optimizer, step, ours)
    assert_close(ours, [w.detach().numpy() for w in theirs], 0.01 if name == "Muon" else 2e-5)  # Theirs is bfloat16.


@pytest.mark.only("torch")
def test_each_recipe_has_the_positions_and_defaults_of_pytorch():
    import torch as pytorch

    for name in ("SGD", "NAdam", "RAdam", "Adamax", "Adafactor", "Muon", "LBFGS"):
        ours, theirs = (
            inspect.signature(getattr(module, name)).parameters.values() for module in (torch, pytorch.optim)
        )
        ours, theirs = (
            [(p.name, p.default) for p in own if p.kind is p.POSITIONAL_OR_KEYWORD] for own in (ours, theirs)
        )
        assert ours == theirs[1:]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: torch.SGD(momentum=0.5, dampening=0.1, nesterov=True), "dampening"),
        (lambda: torch.Adafactor(eps=(None, -1)), r"eps\[1\]"),
        (lambda: torch.Muon(adjust_lr_fn="rms"), "adjust_lr_fn"),
        (lambda: torch.LBFGS(max_iter=0), "`max_iter`"),
        (lambda: torch.SGD(differentiable=True), "differentiable"),
        (lambda: torch.SGD(lr=-1), "`lr`"),
        (lambda: torch.Adam(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: torch.Adam(learning_rate=0.1), "`lr`"),
        (lambda: torch.Adam(momentum=0.1), "momentum"),
        (lambda: chainer.AMSBound(final_lr=-1), "`final_lr`"),
        (lambda: hetu.SGD(l2reg=-1), "`l2reg`"),
        (lambda: mxnet.create("sgd", clip_gradient=0), "clip_gradient"),
        (lambda: mxnet.create("adadelta", lr_scheduler=ox.schedules.StepDecay(1, 1)), "lr_scheduler"),
        (lambda: mxnet.create("rmsprob"), "Did you mean 'rmsprop'"),
        (lambda: ox.compat.tfa.LAMB(gradient_transformers=[list]), "gradient_transformers"),
        (lambda: ox.compat.tfa.Yogi(decay=-1), "`decay`"),
        (lambda: ding.Adam(grad_clip_type="clip_norm"), "clip_value"),
        (lambda: ding.Adam(grad_ignore_type="clip_norm"), "grad_ignore_type"),
        (lambda: ding.RMSprop(grad_norm_type="normalize"), "grad_norm_type"),
    ],
)
@pytest.mark.once
def test_a_bad_argument_is_named_as_its_library_names_it(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.once
@pytest.mark.once
@pytest.mark.parametrize("recipe", [torch.AdamW, torch.LBFGS, ding.RMSprop])
def test_the_parameters_are_refused_by_their_name(recipe):
    for given in ([iter([])], [[{"params": [], "lr": 0.1}]]):
        with pytest.raises(TypeError, match="Leave out `params`"):
            recipe(*given, lr=0.1)
    with pytest.raises(TypeError, match="Leave out `params`"):
        recipe(params=[])


def test_schedules_and_our_own_keywords_pass_through():
    w, schedule = variable([0.0]), keras.optimizers.schedules.PiecewiseConstantDecay([0], [1.0, 0.25])
    optimizer = mxnet.create("sgd", lr_scheduler=schedule, guards=[ox.guards.ClipValue(2)])
    for _ in range(2):
        apply(optimizer, [[5.0]], [w])
    assert_close([w], [[-2.5]])
    optimizer = ding.Adam()
    apply(optimizer, [[-3.0]], [w])
    assert optimizer.stats()["grad_norm"] == pytest.approx(3)
