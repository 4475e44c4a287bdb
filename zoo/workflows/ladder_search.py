"""Finding the largest rung that fits a deadline, while timing as few rungs as possible."""

from collections.abc import Callable
from dataclasses import dataclass

from zoo.config.ladder import Rung
from zoo.models.cost import RunCost
from zoo.utils.clock import read_clock

# A rung is timed if its `cost` predicts at most this multiple of the remaining time. Fixed costs make the prediction
# too high for a larger rung than the measured one, and too low for a smaller one.
UPWARD_TOLERANCE, DOWNWARD_TOLERANCE = 1.3, 0.9


@dataclass(frozen=True)
class RungEstimate:
    """The measured cost of one rung on this data and hardware."""

    rung: Rung
    cost: RunCost
    fit_count: int  # a backtest repeats the run
    sample_count: int
    batches_per_epoch: int
    min_epochs: float
    max_epochs: float

    def compute_seconds(self, epoch_count: float) -> float:
        return self.fit_count * self.cost.compute_total(epoch_count, self.batches_per_epoch)

    @property
    def min_seconds(self) -> float:
        return self.compute_seconds(self.min_epochs)

    def fit_epoch_count(self, seconds: float) -> float:
        """Return the number of epochs that fit in `seconds`, within the rung's range."""
        epoch_seconds = self.batches_per_epoch * self.cost.step_seconds + self.cost.epoch_seconds
        fixed_seconds = self.cost.setup_seconds + self.cost.final_seconds + self.cost.epoch_seconds
        return min(max((seconds / self.fit_count - fixed_seconds) / epoch_seconds, self.min_epochs), self.max_epochs)


def search_ladder(
    rungs: list[Rung], first: RungEstimate, estimate_rung: Callable[[Rung], RungEstimate | None], deadline: float
) -> tuple[RungEstimate, float | None]:
    """Return the largest rung that fits before `deadline`, or else the smallest, and the seconds that the next needs.

    After `first`, each rung to be timed is the largest that the best measurement so far predicts to fit.
    `estimate_rung` returns None for a rung that cannot be used.
    """
    estimates: dict[int, RungEstimate | None] = {rungs.index(first.rung): first}
    while True:
        remaining_seconds = deadline - read_clock()
        usable = {index: estimate for index, estimate in estimates.items() if estimate}
        low = max((index for index in usable if usable[index].min_seconds <= remaining_seconds), default=-1)
        high = min((index for index in usable if index > low), default=len(rungs))
        best = usable[low if low >= 0 else high]
        seconds_per_cost = best.min_seconds / best.rung.cost
        predictions = {
            index: rungs[index].cost * seconds_per_cost for index in range(low + 1, high) if index not in estimates
        }
        tolerance = UPWARD_TOLERANCE if low >= 0 else DOWNWARD_TOLERANCE
        promising = [index for index, seconds in predictions.items() if seconds <= tolerance * remaining_seconds]
        if not promising and (low >= 0 or not predictions):
            too_slow = [usable[high].min_seconds] if high in usable else []
            return best, min([*predictions.values(), *too_slow], default=None)
        index = max(promising, default=min(predictions))
        estimates[index] = estimate_rung(rungs[index])
