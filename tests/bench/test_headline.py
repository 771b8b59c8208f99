"""The command that writes the manual's speed figures."""

import re

import pytest

from bench.headline import __main__ as headline
from bench.headline.medians import rounded
from fastproto.data.markdown import aligned
from tests.support.paths import ROOT

PAGES = ("README.md", "docs/performance.md")


def printed(study, ratio):
    """What a study prints, with `ratio` as every speed-up."""
    tables = {
        "models": [
            [
                ["model", "work", "fastproto s", "× plain", "MB", "plain MB"],
                ["hatt", "10,000 episodes", "5.89", ratio, "48", "36"],
                ["hatt", "training step", "0.0804", ratio, "34", "–"],
            ]
        ],
        "ops": [
            [
                ["op", "pass", "fastproto ms", "× plain", "× best", "extra MB", "plain MB"],
                ["maxsim", "forward", "11", "383", ratio, "0", "1840"],
                ["maxsim", "+ backward", "15.5", "9.86", "6.08", "2", "277"],
            ]
        ],
        "episodes": [
            [["work", "`proto` s", "× loop", "no `model` s"], ["5-way", "0.226", f"{ratio}×", "2.536"]],
            [["head", "`evaluate` ms", "× PyTorch", "× easyfsl"], ["`tim`", "0.54", "4.6×", f"{ratio}×"]],
        ],
        "search": [[["top-5", "s", "× ours", "extra MB"], ["ours", "1.25", "1.00", "12"], ["FAISS", "3", ratio, "2"]]],
    }
    return "\n\n".join(["A processor.", *("\n".join(aligned(table, 1)) for table in tables[study])])


def test_both_pages_get_the_median_of_the_runs_and_keep_their_prose(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        (tmp_path / page).write_bytes((ROOT / page).read_bytes())
    for run, ratio in enumerate(["9.0", "1.5", "2.04"], 1):
        for study in headline.STUDIES:
            (tmp_path / f"{study}-{run}.md").write_text(printed(study, ratio), encoding="utf-8")
    monkeypatch.setattr(headline, "ROOT", tmp_path)
    monkeypatch.setattr(headline, "PEERS", ())
    monkeypatch.setattr("sys.argv", ["", "--train=a", "--test=b", "--runs=3", f"--out={tmp_path}", "--resume"])
    headline.main()

    readme, performance = ((tmp_path / page).read_text(encoding="utf-8") for page in PAGES)
    assert "| Proto-HATT | 2.0× | 2.0× |" in readme
    assert "<!-- over-faiss -->2.0<!-- /over-faiss -->" in readme
    assert "| Proto-HATT | 0.080 | 2.0× (1.5–9.0) | 34 | – |" in performance
    assert "| `maxsim` | 11 | 383× (383–383) | 2.0× (1.5–9.0) | 6.1× (6.1–6.1) | 0 | 1,840 |" in performance
    for page in PAGES:
        before, after = ((folder / page).read_text(encoding="utf-8") for folder in (ROOT, tmp_path))
        assert re.split("<!--.*?-->", before)[::2] == re.split("<!--.*?-->", after)[::2]


def test_every_speed_up_in_the_readme_has_its_range_beside_the_method():
    readme, performance = ((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    speed_ups = set(re.findall(r"([\d.,]+×) \|", readme))
    assert len(speed_ups) > 10
    assert speed_ups <= set(re.findall(r"([\d.,]+×) \([\d.,]+–[\d.,]+\)", performance))


@pytest.mark.parametrize(("value", "text"), [(0.0372, "0.037"), (1, "1.0"), (9.96, "10"), (8217, "8,217")])
def test_a_figure_has_two_digits_or_is_whole(value, text):
    assert rounded(value) == text
