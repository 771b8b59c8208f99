"""The commands of docs/classifier.md, as they are written there."""

import csv
import json
import re
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT


@pytest.mark.lengthy
def test_a_csv_goes_through_the_life_of_a_classifier(tmp_path):
    pytest.importorskip("sentence_transformers")
    shutil.copy(ROOT / "examples/tickets.csv", tmp_path)
    blocks = re.findall(
        r"```sh tutorial\n(.*?)```", (ROOT / "docs/classifier.md").read_text(encoding="utf-8"), re.DOTALL
    )
    done = subprocess.run(["bash", "-e"], input="\n".join(blocks), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def rows(name):
        return list(csv.DictReader((tmp_path / name).read_text().splitlines()))

    assert sorted(int(row["row"]) for row in rows("suspects.csv")) == list(range(1, 25))
    routed = [(row["id"], row["label"]) for row in rows("routed.csv")]
    assert routed == [("T-001", "delivery"), ("T-002", "account"), ("T-003", "none of these")]
    assert "1,You took the money twice,billing," in done.stdout
    report = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert (report["accuracy"], report["classes"], report["out_of_scope_caught"]) == (1, 4, 1)
    assert "fine-tuned" in done.stdout
