"""report.html and label_issues.html fit the viewport, in a browser."""

from pathlib import Path

import pytest
from helpers import TINY_TABLE_COMMAND, fit_table, get_scores, make_churn_rows, run_cli
from serving.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, find_overflow, open_browser

LONG_NAME = "number_of_support_calls_in_the_previous_twelve_months_including_escalations"


@pytest.mark.slow
def test_pages_fit_a_phone_and_a_desktop():
    rows = [
        {LONG_NAME: row["calls"], "months": row["months"], "y": f"{row['status']}_{LONG_NAME}"}
        for row in make_churn_rows(120)
    ]
    with open_browser() as browser:
        fit_table(rows, name=f"{LONG_NAME}.csv", epochs=3)
        get_scores(f"--data.test {LONG_NAME}.csv")  # the overlap adds a column to the scores table
        run_cli(
            f"{TINY_TABLE_COMMAND.replace('fit', 'crossval')} --data.train {LONG_NAME}.csv "
            "--data.target y --trainer.max_epochs 1 --folds 2"
        )
        for path in (Path("scores/report.html"), *Path().rglob("label_issues.html")):
            for viewport in (PHONE_VIEWPORT, DESKTOP_VIEWPORT):
                page = browser.new_page(viewport=viewport)
                page.goto(path.absolute().as_uri())
                assert find_overflow(page) == []
        assert path.name == "label_issues.html"
