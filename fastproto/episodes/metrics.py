"""A training run's reports on disk: JSON lines, and a learning curve."""

import importlib.util
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from fastproto.data.writing import replacing

LINES, CURVE = "metrics.jsonl", "curve.png"
Entry = dict[str, float]


class Metrics:
    """Files of these names that the folder already holds are left alone, unless `replace`."""

    def __init__(self, folder: Path, replace: bool) -> None:
        self.folder, self.begun = folder, False
        self.taken = [] if replace else [name for name in (LINES, CURVE) if (folder / name).exists()]
        for name in self.taken:
            warnings.warn(f"{folder / name} exists, and is left as it is; --overwrite replaces it", stacklevel=2)

    def log(self, history: Sequence[Entry]) -> None:
        """Adds the last entry. The first call writes them all, which drops what a stopped run wrote past its save."""
        if LINES in self.taken:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / LINES).open("a") if self.begun else replacing(self.folder / LINES, "w") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in history[-1 if self.begun else 0 :])
        self.begun = True

    def draw(self, history: Sequence[Entry]) -> None:
        """It takes two reports, and matplotlib."""
        if CURVE in self.taken:
            return
        if len(history) < 2 or importlib.util.find_spec("matplotlib") is None:
            return (self.folder / CURVE).unlink(missing_ok=True)  # an earlier run's
        from matplotlib.figure import Figure

        panels = [("loss", "training loss", 1), ("val_accuracy", "validation accuracy, %", 100)]
        panels = [panel for panel in panels if panel[0] in history[0]]
        figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
        for place, (key, label, scale) in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), place, xlabel="step", ylabel=label)
            axes.plot([entry["step"] for entry in history], [scale * entry[key] for entry in history], marker=".")
        with replacing(self.folder / CURVE, "wb") as file:
            figure.savefig(file, format="png", dpi=120)
