"""Whether a step can run in parts, inside the backward pass, and whether it did."""

import dataclasses
from typing import NamedTuple

from keras_optx.interface import backend
from keras_optx.ir.expression import Norm
from keras_optx.step.pipeline import Pipeline


class Obstacle(NamedTuple):
    """Why no variable can be written until every gradient exists."""

    reason: str
    cure: str


MANUAL_ACCUMULATION = Obstacle("`accumulate` leaves the update to `step`", "Use `gradient_accumulation_steps`")


@dataclasses.dataclass
class Order:
    """How a step ran. JAX fills it in late, once the program around the step is complete."""

    obstacle: Obstacle | None = None
    is_apart: bool = False  # Whether it is outside the program that computes the gradients.
    is_small: bool = False  # Whether all the gradients fit in one part.
    shares_products: bool = False  # Whether matrices of one shape are multiplied together.
    is_released: bool = False
    parts: int = 1

    def __str__(self) -> str:
        if self.is_released or (self.parts > 1 and not self.is_apart):
            return f"inside the backward pass, in {self.parts} part{'s' if self.parts > 1 else ''}"
        if self.obstacle:
            reason = self.obstacle.reason
        elif backend.gradients.are_handed_over:
            reason = "`release_gradients` is off, or got no gradients from `backward()`"
        elif self.is_apart:
            reason = "it is not compiled together with that pass"
        elif self.shares_products:
            reason = "matrices of one shape share their products"
        elif self.is_small:
            reason = "the gradients are too small to gain from parts"
        else:
            reason = "a loop, a call or a table's check holds back the gradients"
        return f"after the backward pass, because {reason}"


def of_situation(is_scaled: bool) -> Obstacle | None:
    if is_scaled:
        cure = "Use `mixed_bfloat16`, or a `loss_scale_factor` with `auto_scale_loss=False`"
        return Obstacle("loss scaling skips the whole step if any gradient overflows", cure)
    if backend.placement.replica_count() > 1 or backend.placement.has_other_processes():
        return Obstacle("the gradients have to be averaged over the replicas", "Use `shard_state=True` to save memory")
    return None


def obstacle_of(norm: Norm, pipeline: Pipeline) -> Obstacle:
    """The obstacle that a norm over several variables is. Its label starts with the stage that measures it."""
    place = norm.label.partition(".")[0]
    if place == "clips":
        return Obstacle("`global_clipnorm` measures all the gradients", "Use `clipnorm`, which clips each by itself")
    if place == "rule" or place in (stage.name for stage in pipeline.update_stages):
        name = " or ".join(type(owner).__name__ for owner in pipeline.owners)
        return Obstacle(f"{name} measures several variables together", "Use an optimizer that does not, such as AdamW")
    name = next((type(guard.stage).__name__ for guard in pipeline.guards if guard.name == place), "a guard")
    return Obstacle(f"{name} measures several gradients together", 'Give each guard `scope="variable"`')
