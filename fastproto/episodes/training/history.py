"""A run's reports on disk: JSON lines, and a learning curve."""

import importlib.util
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from fastproto.arguments import argument
from fastproto.data.writing import naming_if_full, replacing

LINES = "metrics.jsonl"
CURVE = "curve.png"
Entry = dict[str, float]  # one report: the step, the loss, and perhaps the validation accuracy


class HistoryFiles:
    """Files of these names that the folder already holds are left alone, unless `replace`."""

    def __init__(self, folder: Path, replace: bool) -> None:
        self.folder = folder
        self.has_written = False
        self.left_alone = [] if replace else [name for name in (LINES, CURVE) if (folder / name).exists()]
        for name in self.left_alone:
            text = f"{folder / name} exists, and is left as it is; {argument('overwrite', True)} replaces it"
            warnings.warn(text, stacklevel=2)

    def log(self, history: Sequence[Entry]) -> None:
        """Adds the last entry. The first call writes them all, which drops what a stopped run wrote past its save."""
        if LINES in self.left_alone:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / LINES
        entries = history[-1:] if self.has_written else history
        with naming_if_full(path), path.open("a") if self.has_written else replacing(path, "w") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
        self.has_written = True

    def draw(self, history: Sequence[Entry]) -> None:
        """Draws `curve.png`. This is skipped with fewer than two reports, or without matplotlib."""
        if CURVE in self.left_alone:
            return
        if len(history) < 2 or importlib.util.find_spec("matplotlib") is None:
            (self.folder / CURVE).unlink(missing_ok=True)  # an earlier run's
            return
        from matplotlib.figure import Figure

        panels = {"training loss": [entry["loss"] for entry in history]}
        if "val_accuracy" in history[0]:
            panels["validation accuracy, %"] = [100 * entry["val_accuracy"] for entry in history]
        figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
        for place, (label, values) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place, xlabel="step", ylabel=label)
            axes.plot([entry["step"] for entry in history], values, marker=".")
        with replacing(self.folder / CURVE, "wb") as file:
            figure.savefig(file, format="png", dpi=120)
