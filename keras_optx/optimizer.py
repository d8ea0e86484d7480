"""The base class: Keras's optimizer interface over the engine."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras

from keras_optx.backends import Tensor, Variable, backend, keras_internals
from keras_optx.engine import averaging, loops, reports, summary
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.roster import Exclusions, as_list, checked_variables
from keras_optx.guards import MAX_GUARDS, Guard
from keras_optx.ir.expression import Column, Value
from keras_optx.saving import configs, weight_files
from keras_optx.saving.state import StateIO
from keras_optx.settings import hyperparameters
from keras_optx.settings.groups import Group, Groups
from keras_optx.settings.hyperparameters import Choice, ClipLimit, Flag, Integer, LossScale, Number, Period
from keras_optx.settings.selection import Selection
from keras_optx.settings.values import Settings
from keras_optx.state.names import ACCUMULATOR, CLIPS, guard_name
from keras_optx.state.store import Entry
from keras_optx.step import declarations
from keras_optx.step.plan import Action
from keras_optx.step.rule import Hyperparameters, Slots


class Optimizer(keras.optimizers.Optimizer):
    """The base class of keras-optx's optimizers, which all take these arguments.

    Any number may also be a `LearningRateSchedule`, or a callable that takes no arguments.

    Args:
        learning_rate, weight_decay, clipnorm, clipvalue, global_clipnorm, use_ema, ema_momentum,
            ema_overwrite_frequency, loss_scale_factor, gradient_accumulation_steps, name: As in Keras.
        l2: Coupled decay: `l2 * w` is added to the gradient, after any clipping.
        weight_decay_mode: `"scaled"` decays by `learning_rate * weight_decay * w`, and `"absolute"` by
            `weight_decay * w`.
        update_scale: Multiplies the whole update, decay included.
        gradient_scale: Multiplies the gradient, before anything else.
        lr_multiplier: Multiplies the learning rate. It is meant for groups.
        lazy: Whether a sparse gradient updates only the rows that it lists.
        groups: A list of `Group`s. The first that matches a variable takes it.
        guards: A list of guards from `keras_optx.guards`.
        track_grad_norm: Whether `stats()` gives the gradient's norm even where no clip or guard needs it.
        manual_accumulation: Whether to allocate the accumulators of `accumulate` when building. Its first
            call does so otherwise.
        broadcast_every: Under `tf.distribute`, the number of updates after which `broadcast_variables` runs.
        slot_dtype: `"bfloat16"` halves the slots, and rounds them stochastically. They default to float32, or for
            a float64 variable to float64.
        seed: Of that rounding.
    """

    slots: ClassVar[Sequence[Column]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}  # For arguments that it inherits, such as the learning rate.
    # The arguments that may follow the learning rate by position. `...` stands for the parent's, which default to last.
    positional: ClassVar[Sequence[Any]] = ()

    built: bool

    weight_decay = Number(off=0.0, traced_when_off=True)
    clipnorm = ClipLimit()
    clipvalue = ClipLimit()
    global_clipnorm = ClipLimit(per_group=False)
    use_ema = Flag()
    ema_momentum = Number("[0, 1]")
    ema_overwrite_frequency = Period(1)
    loss_scale_factor = LossScale(per_group=False)
    gradient_accumulation_steps = Period(2, per_group=False)
    l2 = Number(off=0.0)
    weight_decay_mode = Choice("scaled", "absolute")
    update_scale = Number()
    gradient_scale = Number("(-inf, inf)")
    lr_multiplier = Number()
    lazy = Flag()
    track_grad_norm = Flag(per_group=False)
    manual_accumulation = Flag(per_group=False)
    broadcast_every = Period(1, per_group=False)
    slot_dtype = Choice(None, "float32", "bfloat16")
    seed = Integer(bits=24, per_group=False)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        l2: Any = 0.0,
        weight_decay_mode: str = "scaled",
        update_scale: Any = 1.0,
        gradient_scale: Any = 1.0,
        lr_multiplier: Any = 1.0,
        lazy: bool = False,
        groups: Sequence[Group] = (),
        guards: Sequence[Guard] = (),
        track_grad_norm: bool = False,
        manual_accumulation: bool = False,
        broadcast_every: int | None = None,
        slot_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        values = {**locals(), **kwargs}
        specs = {"learning_rate": Number(), **self._declared_settings()}
        values = {name: spec.default for name, spec in specs.items()} | values
        if missing := [name for name in specs if values[name] is hyperparameters.REQUIRED]:
            raise TypeError(f"{type(self).__name__} declares `{missing[0]}` without a default, and was given none.")
        guards = _checked_list(guards, Guard, "guards")
        if len(guards) > MAX_GUARDS:
            raise ValueError(f"Argument `guards` may hold at most {MAX_GUARDS}. Received {len(guards)}.")
        for index, guard in enumerate(guards):
            for argument, value in guard.numbers().items():
                specs[f"{guard_name(index)}.{argument}"] = Number(per_group=False)
                values[f"{guard_name(index)}.{argument}"] = value
        settings = Settings(specs, values)
        if sum(values[clip] is not None for clip in CLIPS) > 1:
            received = ", ".join(f"{clip}={values[clip]}" for clip in sorted(CLIPS))
            raise ValueError(
                f"Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set. Received: {received}"
            )
        unknown = {key: value for key, value in kwargs.items() if key not in specs}
        with backend.recurring_names():
            super().__init__(_keras_rate(settings.get(0, "learning_rate")), name=name, **unknown)

        # Plain objects, so that neither Keras nor TensorFlow walks into them when saving.
        self._engine = Engine(self, settings, tuple(guards))
        self._settings = settings
        for group in _checked_list(groups, Group, "groups"):
            self.groups._attach(group, added=False)
        self._engine.refresh()
        self._state = StateIO(self, self._engine)
        self._checkpointing = None
        if backend.name == "tensorflow":
            from keras_optx.saving.tf_checkpoint import Checkpointing

            self._checkpointing = Checkpointing(self, self._engine, self._state)

    def _declared_settings(self) -> dict[str, hyperparameters.Setting]:
        return hyperparameters.declared_settings(type(self))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declarations.complete(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr(type(self), name, None)
        if not isinstance(declared, hyperparameters.Setting | property):
            super().__setattr__(name, value)
        elif "_settings" in vars(self):  # Until then it is Keras's constructor, setting defaults of its own.
            object.__setattr__(self, name, value)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        """Updates the slots in `state`, and returns what is subtracted from the variable."""
        raise NotImplementedError("Define `rule(g, w, state, h)` as a static method.")

    @staticmethod
    def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
        """The variable's final value, given that after the decay and the step. It runs on every row, lazy or not."""
        return w

    def variable_options(self, variable: Variable) -> Mapping[str, Hashable]:
        """Plain values that the rule sees on `h` for this variable, beside the options or in place of them."""
        return {}

    def last_hyperparameters(self, asked_for: str = "last_hyperparameters") -> Any:
        """What the rule saw as `h` in the last update, outside any group, in plain numbers."""
        return reports.last_update(self._engine, asked_for)

    # Steps.

    @backend.untraced
    @exclusive
    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the state of those `variables` that have none yet. The rest keep theirs."""
        self._engine.enrol(as_list(variables, "variables"))
        was_built, self.built = self.built, True
        is_resumed = not was_built and self._state.finish_restoring()
        if self._checkpointing:
            (self._checkpointing.restore_new_slots if is_resumed else self._checkpointing.drop_deferred)()

    @backend.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None:
        """Takes a step. The variables may be any, new or not; they default to all that are being trained."""
        self._run(Action.APPLY, grads, trainable_variables)

    @backend.untraced
    def accumulate(self, grads: Sequence[Any], variables: Sequence[Variable] | None = None) -> None:
        """Adds gradients to the sums that `step` will apply."""
        self._run(Action.ACCUMULATE, grads, variables)

    @backend.untraced
    def step(self) -> None:
        """Applies the accumulated sums and clears them. A variable that was given no gradient stays as it is."""
        if not self._accumulating():
            raise RuntimeError("`step` applies what `accumulate` was given, and that has not been called.")
        self._engine.gather(Action.STEP, self._accumulating(), None, self._engine.run)

    @backend.untraced
    def zero_grad(self) -> None:
        """Discards the accumulated sums."""
        if self._accumulating():
            self._engine.gather(Action.ZERO_GRAD, self._accumulating(), None, self._engine.run)

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None = None) -> Tensor:
        """Takes a step down the gradient of `loss_fn()`, and returns the loss before the step.

        `variables` default, on TensorFlow, to the trainable variables that `loss_fn` uses, and elsewhere to
        those that the optimizer was built with.
        """
        return loops.minimize(self, loss_fn, variables)

    def broadcast_variables(self, variables: Sequence[Variable] | None = None) -> None:
        """Gives every replica the first one's values. Every worker calls it, outside `strategy.run`.

        `variables` default to those that are being trained, with all of the optimizer's state.
        """
        if variables is None and not self.built:
            raise ValueError("`broadcast_variables` needs `variables`, or an optimizer that is built.")
        everything = self._engine.variables_of(self._engine.store.listed())
        chosen = everything if variables is None else checked_variables(as_list(variables, "variables"))
        backend.once(lambda: backend.broadcast_variables(chosen))

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        return loops.stateless_apply(self, optimizer_variables, grads, trainable_variables)

    def _run(self, action: Action, grads: Sequence[Any], variables: Any) -> None:
        if grads := as_list(grads, "grads"):
            self._engine.gather(action, self._prepare(action, variables), grads, self._engine.run)
            reports.watch_eager_steps(self._engine)

    def _prepare(self, action: Action, variables: Any) -> tuple[Entry, ...]:
        if action is Action.ACCUMULATE and self.gradient_accumulation_steps:
            raise ValueError("Use either `accumulate` or `gradient_accumulation_steps`, not both.")
        if variables is None and not self.built:
            raise ValueError(
                "When passing `grads` without `variables`, the optimizer must already be built. "
                "Call `optimizer.build(variables)` first."
            )
        if action is Action.ACCUMULATE and not self.manual_accumulation:
            backend.once(lambda: setattr(self, "manual_accumulation", True))
        if variables is None:
            return tuple(self._engine.store.listed())
        variables = as_list(variables, "trainable_variables")
        if entries := self._engine.entries_of_last_call(variables):
            return entries
        if not self.built or not all(map(self._engine.store.find, variables)):
            backend.check_context(self._iterations, list(filter(backend.is_variable, variables)))
            backend.once(lambda: self.build(variables))
        return self._engine.enrol(variables)

    def _accumulating(self) -> tuple[Entry, ...]:
        entries = self._engine.store.listed() if self.manual_accumulation else ()
        return tuple(entry for entry in entries if ACCUMULATOR in entry.columns)

    @property
    def lowering(self) -> str | None:
        """How the last step ran or was traced: `"native-cpu"`, `"native-cuda"`, `"xla"` or `"plain"`.

        It is `None` before the first.
        """
        return self._engine.lowering_name

    # Hyperparameters and groups.

    @property
    def learning_rate(self) -> Any:
        return self._get_current_learning_rate()

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        variable = self._engine.rate_variable
        if callable(value):
            self._settings.change({(0, "learning_rate"): value})
            self._learning_rate = value
            if variable is not None:
                self._untrack_variable(variable)
        elif variable is None:
            raise TypeError(
                "This optimizer's learning rate follows a schedule or a callable, so it is not settable. "
                "Create the optimizer with a number, or set `lr_multiplier`."
            )
        elif hyperparameters.as_float(value) is None and (keras.ops.is_tensor(value) or backend.is_variable(value)):
            variable.assign(value)
        else:
            self._settings.change({(0, "learning_rate"): value})
            variable.assign(backend.constant(self._settings.get(0, "learning_rate"), variable.dtype))

    @property
    def groups(self) -> Groups:
        return self._engine.roster.groups

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self._engine.guards)

    def add_group(self, group: Group, model: keras.Model | None = None) -> Group:
        """Adds a group, which takes its variables from earlier patterns, layers and predicates.

        All state is kept, and new variables start at `t = 1`. With `model`, `fit` takes up the group and any
        layers that have been unfrozen, even in the middle of an epoch.
        """
        if model is not None:
            keras_internals.attach_state(model)
        self._engine.check_attached()
        group = self._engine.roster.add_group(group, model)
        self._engine.refresh()
        if model is not None:
            self._follow(model)
            self._retrace(model)
        elif self.built:
            self.build([variable for variable in group._selection.members() if variable.trainable])
        return group

    def _retrace(self, model: keras.Model) -> None:
        self._settings.forget_traces()
        keras_internals.retrace(model)

    def _follow(self, model: keras.Model | None) -> None:
        """Builds on the model's trainable variables, if they are not the ones that are listed."""
        is_own = model is not None and keras_internals.unwrap(getattr(model, "optimizer", None)) is self
        if model is not None and is_own and self.built:
            variables = model.trainable_variables
            if list(map(id, variables)) != list(map(id, self._listed_variables())):
                self.build(variables)
            keras_internals.tell_wrapper(model, variables)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Sequence[str] | None = None) -> None:
        """As in Keras. It holds across groups, covers `l2` too, and is saved."""
        if self.built:
            raise ValueError("`exclude_from_weight_decay()` can only be configured before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self._exclude(None if var_list is None else list(var_list), names)

    def _exclude(self, target: Any, names: Sequence[str]) -> None:
        selection = None if target is None else Selection(target, "`var_list`")
        self._engine.roster.exclusions = Exclusions(selection, names)

    # Reporting.

    def stats(self) -> dict[str, Any]:
        """`grad_norm`, the last 2-norm before any clip, and the totals `clipped_steps` and `skipped_steps`.

        They cost a pass over the gradients, so they are measured only with a guard, a norm clip or
        `track_grad_norm=True`. Otherwise, and before the first update, `grad_norm` is `None`.
        """
        return reports.stats(self._engine)

    def summary(self, line_length: int | None = None, print_fn: Callable[[str], Any] | None = None) -> None:
        """Prints each group's variables, hyperparameters, state memory and lowering."""
        shared = inspect.signature(Optimizer.__init__).parameters
        summary.print_summary(self, self._engine, {k: p.default for k, p in shared.items()}, line_length, print_fn)

    # The weight average.

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Overwrites the variables with their averages, if there are any. `fit` calls it when it ends."""
        averaging.overwrite_with_averages(self._engine.store, var_list)
        reports.warn_if_skipping(self._engine)
        reports.warn_if_never_trained(self._engine, var_list)

    # `SwapEMAWeights` zips these two private lists, so the variables that have an average come first.

    @property
    def _trainable_variables(self) -> list[Variable]:
        store = self._engine.store
        return [entry.variable for entry in dict.fromkeys([*averaging.averaged(store), *store.listed()])]

    @property
    def _model_variables_moving_average(self) -> list[Variable]:
        if not averaging.averaged(self._engine.store):
            raise AttributeError("The optimizer keeps no weight average.")
        averages = averaging.averages(self._engine.store)
        if len(averages) < len(self._listed_variables()) and keras_internals.swaps_averages_by_the_models_order():
            raise NotImplementedError("`SwapEMAWeights` needs Keras 3.15 or later if some variables have no average.")
        return averages

    # State.

    def _listed_variables(self) -> list[Variable]:
        return [entry.variable for entry in self._engine.store.listed()]

    @property
    def variables(self) -> list[keras.Variable]:
        """The step count, the learning rate, the slots of each variable being trained, then our bookkeeping."""
        if backend.name == "jax" and keras_internals.is_jax_trainer_asking():
            self._follow(keras_internals.calling_model(self))
        return [*self._variables, *self._engine.store.variables()]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as NumPy arrays and plain Python values."""
        return self._state.take()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores `state_dict()`, or raises a `ValueError` that names the first mismatch and changes nothing."""
        self._state.restore(state)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the values of `variables`: this optimizer's, or those of its stock Keras twin."""
        weight_files.set_weights(self, weights)

    def save_own_variables(self, store: Any) -> None:
        self._follow(keras_internals.calling_model(self))
        weight_files.save(self._state, store)

    def load_own_variables(self, store: Any) -> None:
        self._follow(keras_internals.calling_model(self))
        weight_files.load(self, store)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        assert self._checkpointing
        return self._checkpointing.children(save_type)

    def get_config(self) -> dict[str, Any]:
        self._follow(keras_internals.calling_model(self))
        return {"name": self.name, **configs.of_engine(self._engine)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        arguments, exclusions = configs.read(config, custom_objects)
        optimizer = cls(**arguments)
        optimizer._engine.roster.exclusions = exclusions
        return optimizer


def _keras_rate(rate: Any) -> Any:
    return (lambda: rate) if backend.is_variable(rate) else rate


def _checked_list(items: Any, kind: type, argument: str) -> list[Any]:
    items = [] if items is None else items
    if not isinstance(items, list | tuple | Groups) or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"Argument `{argument}` must be a list of `{kind.__name__}`s. Received: {argument}={items!r}")
    return list(items)
