"""The prediction options. They are declared here, without NumPy, because `import zoo` reads them."""

from dataclasses import dataclass
from typing import Annotated

from zoo.errors import ZooError
from zoo.utils.options import SCORING

MAX_BEAMS = 100


@dataclass(frozen=True)
class PredictionOptions:
    """Options that convert a network's output into predictions.

    Each field is also a flag of `zoo predict` and of an export's script, a keyword of `zoo.predict` and
    `TrainedModel.predict`, and a field of a request to `zoo serve`.

    Args:
        threshold: The decision threshold of labels, or of the second of two classes.
        probabilities: Add each class's probability. By default for up to 20 classes.
        beam_size: The beam width for generation. By default 5; 1 is greedy search.
        top_k: Add the k most probable classes, with their probabilities.
        interval: Add a prediction interval with this coverage, such as 0.9.
        explain: Add each prediction's most influential columns, words or regions.
        embeddings: Add the vector that the network passes to its head.

    Raises:
        ZooError: If a value is out of range.
    """

    threshold: Annotated[float | None, SCORING] = None
    probabilities: bool | None = None
    beam_size: Annotated[int | None, SCORING] = None
    top_k: int | None = None
    interval: Annotated[float | None, SCORING] = None
    explain: bool = False
    embeddings: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise ZooError(f"`threshold` must be from 0 to 1, not {self.threshold}.")
        if self.beam_size is not None and not 1 <= self.beam_size <= MAX_BEAMS:
            raise ZooError(f"`beam_size` must be from 1 to {MAX_BEAMS}, not {self.beam_size}.")
        if self.top_k is not None and self.top_k < 1:
            raise ZooError(f"`top_k` must be 1 or more, not {self.top_k}.")
        if self.interval is not None and not 0 < self.interval < 1:
            raise ZooError(f"`interval` must lie between 0 and 1, such as 0.9, not {self.interval}.")
