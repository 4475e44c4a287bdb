import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
from helpers import fit_table, get_scores

from zoo.evaluation import importance


def test_grouped_permutations_find_the_important_columns_of_a_wide_table(monkeypatch):
    values = np.random.default_rng(0).normal(size=(500, 80)).round(3)
    rows = [{f"x{index}": value for index, value in enumerate(row)} | {"y": row[17] + row[60]} for row in values]
    fit_table(rows, "--model.members 2", epochs=10)
    run_batches = Mock(wraps=importance.run_batches)
    monkeypatch.setattr(importance, "run_batches", run_batches)
    monkeypatch.setattr(importance, "MAX_PERMUTATIONS", 30)
    monkeypatch.setattr(importance, "INITIAL_GROUP_COUNT", 6)
    get_scores()
    ranked_names = re.findall(r'<td class="name">(x\d+)<', Path("scores/report.html").read_text("utf-8"))
    assert set(ranked_names[:2]) == {"x17", "x60"}
    assert run_batches.call_count == 31  # one call is for the unshuffled loss
