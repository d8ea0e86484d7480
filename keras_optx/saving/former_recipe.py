"""Lets the optimizer of `recommended(model, steps)` resume a run of version 0.2.0, with that version's recipe.

That was a plain `Muon`, or for a pretrained model `AdamW`, under `WholeRun`, and with up to three groups of its own.
Today's optimizer takes the same steps, given other hyperparameters and another treatment for each variable.
"""

from typing import Any

from keras_optx.engine.engine import Engine
from keras_optx.saving import lora
from keras_optx.saving.checks import State
from keras_optx.saving.records import Record
from keras_optx.schedules import WholeRun
from keras_optx.settings import DEFAULT, RATE, given, hyperparameters
from keras_optx.settings.groups import group_numbers
from keras_optx.settings.roles import Treatment

_OWN_GROUPS = ("complex", "heads", "lora")
_CHOSEN = (
    *("weight_decay", "adam_weight_decay", "adam_lr_ratio", "adam_beta_2"),
    *("product_dtype", "use_ema", "ema_momentum"),
)
_USUAL_PEAKS = {"Muon": 0.04, "AdamW": 5e-5}


def class_after_upgrade(engine: Engine, state: State) -> str:
    """The class of optimizer that the state is for, once `upgraded` has had it."""
    saved, own = state["class_name"], type(engine.owner).__name__
    had_a_schedule = state["hyperparameters"][DEFAULT]["learning_rate"] == given.DYNAMIC
    is_former = own == "Recommended" and engine.settings["steps"] and saved in _USUAL_PEAKS and had_a_schedule
    return own if is_former else saved


def upgraded(engine: Engine, state: State) -> State:
    """The state of such a run as today's optimizer would have saved it. Any other state is returned as it is."""
    if (name := class_after_upgrade(engine, state)) == state["class_name"]:
        return state
    groups = dict(zip(state["groups"], state["hyperparameters"][DEFAULT + 1 :], strict=True))
    users = {key: values for key, values in groups.items() if key not in _OWN_GROUPS or key in engine.groups}
    shares = {key: groups[key].get("lr_multiplier", 1.0) for key in groups.keys() - users.keys()}
    chosen, rate = _chosen(engine, state), engine.given.values[RATE][0]
    peak, ungrouped = _peak(engine, state), _positions_in_no_group(engine)

    def with_treatment(record: Record) -> Record:
        group = "lora" if lora.is_factor(record["path"]) else "heads" if record["role"][0] == "head" else ""
        share = shares.get(group, 1.0) if record["position"] in ungrouped else 1.0
        treatment = Treatment(share * peak / rate, "The run began with version 0.2.0.", is_final=True)
        return {**record, "treatment": treatment._replace(is_orthogonal="velocity" not in record["slots"])._asdict()}

    return {
        **state,
        "class_name": name,
        "learning_rate": rate * state.get("learning_rate_scale", 1.0),
        "initial_learning_rate": rate,
        "groups": list(users),
        "hyperparameters": [state["hyperparameters"][DEFAULT] | chosen | {"learning_rate": rate}, *users.values()],
        "changed": [*(key for key in state["changed"] if key[0] <= len(users)), *([DEFAULT, key] for key in chosen)],
        "given": [],
        **{key: list(map(with_treatment, state[key])) for key in ("variables", "frozen")},
    }


def _chosen(engine: Engine, state: State) -> dict[str, Any]:
    """The hyperparameters that give today's optimizer the saved run's rule and schedule."""
    saved = dict(state["hyperparameters"][DEFAULT])
    if state["class_name"] == "Muon":
        saved["adam_weight_decay"] = saved["adam_weight_decay"] or 0.0
    else:
        saved["adam_beta_2"] = saved["beta_2"]
    schedule = WholeRun(1.0, engine.settings["steps"])
    return {name: saved[name] for name in _CHOSEN if name in saved} | {
        "warmup_steps": max(schedule.warmup_steps / engine.micro_batches, 1.0),
        "ageing": 0.0,
        "fall_share": schedule.decay_steps / schedule.steps,
        "run_epochs": engine.link.fit.epochs if engine.link.fit else 0,
    }


def _peak(engine: Engine, state: State) -> float:
    """The schedule's peak, which no state holds. The rate of the last update tells it, unless that was 0."""
    last_batch = max(state["iterations"] // engine.micro_batches * engine.micro_batches - 1, 0)
    share = float(hyperparameters.evaluate(WholeRun(1.0, engine.settings["steps"]), last_batch))
    scale = share * state.get("learning_rate_scale", 1.0)
    return state["stats"]["last_rate"] / scale if scale else _USUAL_PEAKS[state["class_name"]]


def _positions_in_no_group(engine: Engine) -> set[int]:
    weights = engine.roster.model_weights()
    numbers = group_numbers(engine.groups.definitions(), weights) if weights else []
    return {position for position, number in enumerate(numbers) if number == DEFAULT}
