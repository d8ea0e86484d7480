"""`optimizer.bind(model)`."""

import gc
import weakref

import keras
import numpy as np
import pytest
from helpers import apply, assert_close, small_data, small_model, snapshot

import keras_optx as ox


def _ones(variables):
    return [np.ones(v.shape) for v in variables]


@pytest.mark.once
def test_a_group_may_match_only_frozen_layers_of_a_bound_model():
    model = small_model()
    model.get_layer("low").trainable = False
    optimizer, before = ox.SGD(1, groups=[ox.Group("low", lr_multiplier=0.5)]), snapshot(model.weights)
    with pytest.raises(ValueError, match=r"matches no variable.*optimizer.bind\(model\)"):
        optimizer.build(model.trainable_variables)
    optimizer.bind(model).build(model.trainable_variables)
    model.trainable = True
    apply(optimizer, _ones(model.weights), model.weights)
    assert_close(model.weights, [w - rate for w, rate in zip(before, [0.5] * 2 + [1] * 4, strict=True)])


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: ox.LossScaleOptimizer(inner, 1)])
def test_a_bound_optimizer_needs_no_list_of_variables(wrap):
    model, (x, _) = small_model(), small_data()
    before = snapshot(model.weights)
    wrap(ox.SGD(1)).bind(model).apply([keras.ops.ones(v.shape) for v in model.weights])
    assert_close(model.weights, [w - 1 for w in before])
    wrap(ox.SGD(1)).bind(model).minimize(lambda: keras.ops.mean(model(x)))
    assert_close(model.weights[-1:], [before[-1] - 2])


@pytest.mark.once
def test_the_config_of_a_bound_optimizer_finds_frozen_layers_again_under_other_names():
    first, second = small_model(), keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, (4, 4, 1))])
    first.layers[0].trainable = second.layers[0].trainable = False
    config = ox.SGD(1, groups=[ox.Group(first.layers[0], lr_multiplier=0)]).bind(first).get_config()
    optimizer, before = ox.SGD.from_config(config).bind(second), snapshot(second.weights)
    optimizer.build(second.trainable_variables)
    apply(optimizer, _ones(second.weights), second.weights)
    assert_close(second.weights, [w - rate for w, rate in zip(before, [0] * 2 + [1] * 4, strict=True)])


@pytest.mark.once
def test_the_link_takes_only_a_model_and_does_not_keep_it_alive():
    model, optimizer = small_model(), ox.SGD()
    with pytest.raises(TypeError, match="`model` must be a Keras model"):
        optimizer.bind(model.weights)
    optimizer.bind(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
