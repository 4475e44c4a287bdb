"""The plan of a run with a time limit, and the part of it that config.yaml stores."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from zoo.errors import ZooError
from zoo.models.cost import RunCost

# Fractions of the time limit. A run aims at the target, and is revised if it would end outside the other two.
MIN_TIME_FRACTION, TARGET_TIME_FRACTION, MAX_TIME_FRACTION = 0.82, 0.92, 0.98
EXIT_SECONDS = 1.0  # from the last checkpoint to the end of the process


@dataclass(frozen=True)
class TrainingPlan:
    """What the planner chose, and what the run needs to keep to its time limit."""

    settings: dict[str, Any]  # of the chosen rung
    step_count: int | None  # optimizer steps; None if the user set the length of the run
    max_step_count: int  # beyond which more steps do not help
    cost: RunCost  # of one fit
    fit_count: int  # a backtest repeats the run afterwards, with the same steps
    ceiling_reason: str  # why more time than `max_step_count` steps need does not help


@dataclass
class StepSchedule:
    """The planned number of optimizer steps and its revisions, from which a run is reproduced without a clock."""

    minutes: float
    step_counts: list[list[int]]  # [step, count] pairs: from that step on, the run has that many steps in total

    @classmethod
    def from_dict(cls, plan: dict[str, Any]) -> Self:
        """Return the schedule of the option `trainer.plan`. Raise `ZooError` if it is malformed."""
        with suppress(KeyError, TypeError, ValueError):
            step_counts = [[int(start), int(count)] for start, count in plan["step_counts"]]
            starts = [start for start, count in step_counts if start < count]
            if starts[:1] == [0] and sorted(set(starts)) == [start for start, _ in step_counts]:
                return cls(float(plan["minutes"]), step_counts)
        raise ZooError(f"`trainer.plan` is not a plan that zoo wrote: {plan}. Remove it, or set `minutes`.")

    @property
    def initial_step_count(self) -> int:
        return self.step_counts[0][1]

    def get_step_count(self, step: int) -> int:
        """Return the total number of steps as it was planned at `step`."""
        return [count for start, count in self.step_counts if start <= step][-1]

    def to_initial_step(self, step: int) -> float:
        """Return the position of `step` in the initial schedule. A revision rescales the remainder of it."""
        position = 0.0
        for (start, count), (end, _) in pairwise([*self.step_counts, [step, 0]]):
            if start < step:
                position += (min(step, end) - start) * (self.initial_step_count - position) / (count - start)
        return position
