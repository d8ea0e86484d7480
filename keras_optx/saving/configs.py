"""An optimizer's config: its constructor's arguments, as JSON."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.engine.roster import Exclusions
from keras_optx.settings import hyperparameters
from keras_optx.settings.groups import group_config, group_from_config
from keras_optx.settings.selection import Selection
from keras_optx.settings.table import RATE_SCALES


def of_engine(engine: Engine) -> dict[str, Any]:
    roster = engine.roster
    values = {**engine.settings.own_values(), "learning_rate": reports.current_rate(engine)}
    config = {name: hyperparameters.serialize(value) for name, value in values.items()}
    variables, weights = roster.candidates(engine.listed_variables()), roster.model_weights()
    config["groups"] = [group_config(group, variables, weights) for group in engine.groups.definitions()]
    config["guards"] = [keras.saving.serialize_keras_object(guard) for guard in engine.guards]
    if not roster.exclusions.is_empty:
        selection = roster.exclusions.selection.get_config(variables, weights)
        config["weight_decay_exclusions"] = {"variables": selection, "names": roster.exclusions.names}
    if engine.settings.rate_scale != 1:
        config["learning_rate_scale"] = engine.settings.rate_scale
    return config


def read(config: Mapping[str, Any], custom_objects: Any) -> tuple[dict[str, Any], Exclusions, float]:
    """From a config: the constructor's arguments, the exclusions from weight decay, and the schedule's scale."""
    config = dict(config)
    rate_scale = RATE_SCALES.check(config.pop("learning_rate_scale", 1.0), "learning_rate_scale")
    saved, name = config.pop("weight_decay_exclusions", None), config.pop("name", None)
    groups = [group_from_config(group, custom_objects) for group in config.pop("groups", ())]
    guards = [hyperparameters.deserialize(guard, custom_objects) for guard in config.pop("guards", ())]
    values = {key: hyperparameters.deserialize(value, custom_objects) for key, value in config.items()}
    selection = Selection.from_config(saved["variables"], "`var_list`") if saved else None
    exclusions = Exclusions(selection, saved["names"] if saved else ())
    return {**values, "name": name, "groups": groups, "guards": guards}, exclusions, rate_scale
