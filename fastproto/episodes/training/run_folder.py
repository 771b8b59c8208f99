"""The folder that a run writes to.

A run that replaces an earlier one works in a subfolder, and takes the earlier one's place only when it has finished.
"""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastproto.checkpoint import MANIFEST, Checkpoint
from fastproto.checkpoint.folder import Contents, Tensors, read_folder, read_manifest
from fastproto.data.source import PathLike
from fastproto.data.writing import copy_permissions
from fastproto.episodes.training.history import CURVE, LINES, Entry, HistoryFiles

REPLACEMENT = "replacement.partial"


def files_of_run(out: PathLike) -> list[Path]:
    """What a run may replace."""
    return [Path(out), *(Path(out, name) for name in (MANIFEST, LINES, CURVE))]


def stored_descriptions(out: Path) -> list[dict[str, Any]]:
    """Those of the runs in the folder, the latest first."""
    return [read_manifest(folder) for folder in (out / REPLACEMENT, out) if (folder / MANIFEST).exists()]


class RunFolder:
    """Unfinished checkpoints and the reports go to `work`, which is `out` or the subfolder."""

    def __init__(self, out: Path, overwrite: bool, resume: bool) -> None:
        self.out = out
        self.may_replace = overwrite or resume
        holds_earlier_run = any((out / name).exists() for name in (MANIFEST, LINES, CURVE))
        self._work_in(out / REPLACEMENT if overwrite and holds_earlier_run else out)

    def _work_in(self, folder: Path) -> None:
        self.work = folder
        self.history_files = HistoryFiles(folder, self.may_replace)

    def stored_run(self, check_same: Callable[[Contents], None]) -> Contents | None:
        """What to resume from: the unfinished replacement if it is this run, or else the folder's own checkpoint."""
        refusal = None
        for folder in (self.out / REPLACEMENT, self.out):
            if (folder / MANIFEST).exists():
                try:
                    stored = read_folder(folder, with_state=True)
                    check_same(stored)
                except ValueError as error:
                    refusal = refusal or error
                    continue
                self._work_in(folder)
                return stored
        if refusal is not None:
            raise refusal
        return None

    def _open_work(self) -> None:
        """The earlier run's files may be private, so the subfolder is."""
        if self.work != self.out and not self.work.exists():
            self.work.mkdir(mode=0o700)

    def log(self, history: Sequence[Entry]) -> None:
        self._open_work()
        self.history_files.log(history)

    def save_unfinished(
        self, checkpoint: Checkpoint, state: Tensors, weights: Tensors | None, history: Sequence[Entry]
    ) -> None:
        self._open_work()
        checkpoint.save(self.work, self.may_replace, state=state, weights=weights)
        self.may_replace = True
        self.history_files.draw(history)

    def save_finished(self, checkpoint: Checkpoint, weights: Tensors | None, history: Sequence[Entry]) -> None:
        if self.work == self.out:
            checkpoint.save(self.out, self.may_replace, weights=weights)
            self.history_files.draw(history)
            return
        self._open_work()
        self.history_files.draw(history)
        checkpoint.save(self.out, overwrite=True, weights=weights)
        for name in (LINES, CURVE):
            if (self.work / name).exists():
                copy_permissions(self.out / name, self.work / name)
                (self.work / name).replace(self.out / name)
            else:
                (self.out / name).unlink(missing_ok=True)
        shutil.rmtree(self.work)

    def drop_unsaved(self) -> None:
        """After a failure, removes a replacement that holds nothing to resume from."""
        if self.work != self.out and not (self.work / MANIFEST).exists():
            shutil.rmtree(self.work, ignore_errors=True)
