"""Hidden drafts of files that are still being written.

A writer holds the operating system's lock on its draft. A draft that nobody holds was left by a killed process.
"""

import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


def draft_of(path: Path) -> Path:
    """A new hidden name beside `path`. Drafts of it that killed processes left are removed first."""
    remove_abandoned_drafts(path.parent, path.name)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def drafting(path: Path, shown_as: Path) -> Iterator[Path]:
    """An empty draft of `path`, which is removed unless the block renames it. Errors name `shown_as` in its place."""
    draft = draft_of(path)
    try:
        draft.touch()
        with ExitStack() as held:
            with suppress(OSError):  # some file systems have no locks
                held.enter_context(_holding(draft))
            yield draft
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(shown_as)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_abandoned_drafts(folder: Path, name: str | None = None) -> None:
    """Those of the file or subfolder with this name, or else all in the folder."""
    try:
        matches = [match for entry in os.listdir(folder) if (match := _DRAFT.fullmatch(entry))]
    except OSError:
        return
    for draft in (folder / match[0] for match in matches if name in (None, match[1])):
        with suppress(OSError), _holding(draft):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()


@contextmanager
def _holding(draft: Path) -> Iterator[None]:
    """Raises `OSError` if another writer holds the draft."""
    if sys.platform == "win32":  # which refuses to remove a file that is open
        yield
        return
    import fcntl

    descriptor = os.open(draft, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
