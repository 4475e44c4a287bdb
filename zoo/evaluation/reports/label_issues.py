"""label_issues.csv and label_issues.html: the samples most likely to be mislabeled, by out-of-fold loss."""

from pathlib import Path

import numpy as np

from zoo.data.raw_dataset import RawDataset
from zoo.evaluation.reports.evaluation_report import build_example_cards
from zoo.evaluation.reports.rendering import render_template
from zoo.inference.writers import write_predictions

MAX_DISPLAYED_ISSUES = 96


def write_label_issues(directory: Path, raw_dataset: RawDataset, columns: dict[str, list], losses: np.ndarray) -> None:
    """Write both files into `directory`. `columns` and `losses` have a value for each row of `raw_dataset`."""
    ranking = np.argsort(-losses, kind="stable")
    ranked_columns = {
        name: [values[row] for row in ranking]
        for name, values in (columns | {"loss": losses.tolist()}).items()
        if not name.startswith("probability_")
    }
    write_predictions(directory / "label_issues.csv", ".csv", [ranked_columns])
    cards = build_example_cards(columns, raw_dataset, ranking[:MAX_DISPLAYED_ISSUES], "loss", losses)
    page = render_template("label_issues.html", raw_dataset=raw_dataset, cards=cards)
    (directory / "label_issues.html").write_text(page, "utf-8")
