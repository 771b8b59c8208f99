"""The progress bar of training, evaluation and prediction."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int | None, unit: str, shown: bool, done: int = 0) -> Any:
    # A log file keeps every refresh, so it gets fewer.
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=total, initial=done, unit=unit, disable=not shown, mininterval=interval)
