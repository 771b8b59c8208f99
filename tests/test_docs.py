"""The manual's Python examples run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from fastproto.cli import main

ROOT = Path(__file__).parents[1]


def programs_of(page):
    """Each block stands alone, except that the recipes share their first and a tutorial is one program."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    if page.name in ("speed-up.md", "episodes.md"):
        return ["\n".join(blocks)]
    return [blocks[0] + block for block in blocks[1:]] if page.name == "migration.md" else blocks


BLOCKS = [
    pytest.param(code, id=f"{page.name}-{i}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for i, code in enumerate(programs_of(page))
    if page.name != "episodes.md"  # it has a test of its own
]


@pytest.mark.parametrize("code", BLOCKS)
def test_example(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def figures_by_head(text):
    """The numbers in each row of the Markdown tables, joined for rows of one name."""
    figures = {}
    for name, cells in re.findall(r"^\| `?([\w-]+)`? +\|(.*±.*)$", text, re.MULTILINE):
        figures.setdefault(name, []).extend(map(float, re.findall(r"-?\d+\.\d+", cells.replace("−", "-"))))
    return figures


def test_the_tutorial_on_episodes_prints_its_table(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/episodes.md"
    text = page.read_text(encoding="utf-8")
    exec(*programs_of(page), {})
    printed = figures_by_head(capsys.readouterr().out)
    assert len(printed) == 9
    assert figures_by_head(text) == {name: pytest.approx(row, abs=0.1) for name, row in printed.items()}
    for line in re.search(r"```sh tutorial\n(.*?)```", text, re.DOTALL)[1].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    output = capsys.readouterr().out
    assert figures_by_head(output)["pt-map"] == printed["pt-map"][4:]
    assert "3..10-way 1..10-shot" in output


@pytest.mark.parametrize(("name", "least"), [("own_model", 90), ("image_features", 80)])
def test_a_program_that_trains(name, least, capsys):
    with torch.random.fork_rng():
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(re.match(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > least


def test_the_program_that_classifies_a_csv(monkeypatch, capsys):
    pytest.importorskip("sentence_transformers")
    texts = ["My parcel is two weeks late", "I cannot log in"]
    monkeypatch.setattr("sys.argv", ["", str(ROOT / "examples/tickets.csv"), *texts])
    runpy.run_path(str(ROOT / "examples/classify_csv.py"))
    assert re.findall(r": '(\w+)'", capsys.readouterr().out) == ["delivery", "account"]


def test_the_program_with_its_own_head(capsys):
    runpy.run_path(str(ROOT / "examples/own_head.py"), run_name="__main__")
    results = re.findall(r"(\w+): accuracy ([\d.]+)%, and \2% after reloading", capsys.readouterr().out)
    assert [name for name, accuracy in results if float(accuracy) > 90] == ["ProtoHead", "CosineHead"]


def test_the_program_that_tags_tokens(capsys):
    runpy.run_path(str(ROOT / "examples/token_tagging.py"))
    nearest, mean = map(float, re.findall(r"F1 ([\d.]+)%", capsys.readouterr().out))
    assert nearest > max(mean, 90)
