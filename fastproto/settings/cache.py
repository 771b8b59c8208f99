"""Where fastproto keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """None if FASTPROTO_CACHE is "off"."""
    chosen = os.environ.get("FASTPROTO_CACHE")
    if chosen == "off":
        return None
    if chosen:
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastproto").expanduser()
