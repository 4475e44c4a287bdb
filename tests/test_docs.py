"""The guides' code blocks, run as printed but with shorter training, and their links."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    REPO_ROOT,
    make_churn_rows,
    make_house_rows,
    make_pair_rows,
    make_review_rows,
    make_sales_rows,
    run_cli,
    write_csv,
    write_images,
)

PAGES = [REPO_ROOT / "README.md", *sorted((REPO_ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["your-data", "your-model", "deploy", "python", "decisions", "pretrained", "forecasting"]
)
def test_the_code_blocks_of_a_guide_run(name, backbone_flags):
    write_images("photos/train")
    write_images("photos/test", seed=1)
    write_csv("houses.csv", make_house_rows())
    write_csv("new-houses.csv", make_house_rows(5, seed=1))
    write_csv("churn.csv", make_churn_rows())
    write_csv("customers.csv", make_churn_rows(5, seed=1))
    write_csv("sales.csv", make_sales_rows(future_count=28))
    write_csv("news.csv", make_review_rows())
    write_csv("pairs.tsv", [{"de": r["digits"], "en": r["words"]} for r in make_pair_rows(30)], delimiter="\t")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPO_ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.S)
    namespace = {}
    for language, code in blocks:
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        else:
            for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
                if program == "python":
                    assert subprocess.check_output([sys.executable, *words])
                    continue
                extra = backbone_flags["vit_finetune"] if "vit_finetune" in words else ""
                extra += " --trainer.max_epochs 1" if words[0] in ("fit", "crossval", "tune") else ""
                assert program == "zoo" and run_cli(f"{shlex.join(words)} {extra}")
    assert blocks


def test_relative_links_point_to_existing_files():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page.name, link)
