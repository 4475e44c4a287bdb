"""The result of the commands that score, and its display in a notebook."""

import html
from pathlib import Path
from typing import Any

from zoo.utils.formatting import format_number


class Scores(dict):
    """The contents of metrics.json, as `zoo.test`, `zoo.validate` and `zoo.crossval` return them.

    Each metric `m` has its 95% confidence interval in `m_low` and `m_high`, and a baseline's score in
    `baseline_m`. Cross-validation gives a mean and a standard deviation instead. A notebook displays the report.

    Args:
        values: The scores by name.
        folder: The directory or URL that holds metrics.json. It is also an attribute.

    Example:
        >>> scores = zoo.test("best.ckpt")
        >>> scores["rmse"], scores["baseline_rmse"], scores.folder / "report.html"
    """

    def __init__(self, values: dict[str, Any], folder: Path | str) -> None:
        super().__init__(values)
        self.folder = folder.absolute() if isinstance(folder, Path) else folder
        self._report_html = render_report(Path(folder))  # read eagerly: a later command may replace it

    def _repr_html_(self) -> str:
        return self._report_html or render_scores("Scores", self)


def render_scores(title: str, scores: dict[str, Any]) -> str:
    """Return `scores` as an HTML table."""
    rows = (
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(format_number(value))}</td></tr>"
        for name, value in scores.items()
    )
    return f"<table><caption>{html.escape(title)}</caption>{''.join(rows)}</table>"


def render_report(directory: Path) -> str:
    """Return the report.html in `directory` as a sandboxed iframe, or "" if there is none."""
    if not (report := directory / "report.html").is_file():
        return ""
    return f'<iframe sandbox srcdoc="{html.escape(report.read_text("utf-8"))}" width="100%" height="700"></iframe>'
