"""Guards for what is written: an output has one writer at a time, and is never one of the inputs."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastproto.data.drafts import remove_abandoned_drafts
from fastproto.data.source import PathLike
from fastproto.data.writing import check_new, is_stream

FOLDER_LOCK = ".fastproto.lock"
_CHECKPOINT_FILES = ("checkpoint.json", "metrics.jsonl", "weights-", "state-", "vocabulary-")
_NEVER_READ_IN_A_FOLDER = (".csv", ".tsv", ".jsonl", ".ndjson", ".png", ".svg", ".pdf")

_held: set[tuple[int, Path]] = set()  # each lock of this process, with its thread


@contextmanager
def _locked(lock_path: Path, output: PathLike) -> Iterator[None]:
    """The operating system holds the lock, and so frees it when a process is killed. It may be taken again within."""
    import filelock  # here, so that the models and the bench run without it

    key = threading.get_ident(), lock_path
    if key in _held:
        yield
        return
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"another run is writing to {output}; wait for it, or write elsewhere") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from None
    _held.add(key)
    try:
        yield
    finally:
        _held.discard(key)
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextmanager
def claiming_file(path: PathLike, overwrite: bool) -> Iterator[None]:
    """Checks that `path` may be written, and keeps other runs from it until the block ends."""
    check_new(path, overwrite)
    if is_stream(path):
        yield
        return
    target = Path(path).resolve()
    with _locked(target.with_name(f".{target.name}.lock"), path):
        check_new(path, overwrite)  # another run may have ended just now
        yield


@contextmanager
def claiming_folder(path: PathLike) -> Iterator[None]:
    """Keeps other runs from the folder. If it had to be made and stays empty, it is removed again."""
    folder = Path(path).resolve()
    new_folders = [x for x in (folder, *folder.parents) if not x.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder / FOLDER_LOCK, path):
            remove_abandoned_drafts(folder.parent, folder.name)
            remove_abandoned_drafts(folder)
            yield
    finally:
        with suppress(OSError):
            for new_folder in new_folders:
                new_folder.rmdir()


def check_apart(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike]) -> None:
    """Raises if an output is an input, under any name, or is a file in an input folder, or is another output."""
    existing = [path for path in inputs if os.path.exists(path)]
    seen = set()
    for output in outputs:
        if output is None or is_stream(output):
            continue
        target = Path(output).resolve()
        if target in seen:
            raise ValueError(f"{output} is given for two outputs; name two files")
        seen.add(target)
        for source in existing if target.exists() else []:
            if target.samefile(source):
                raise ValueError(f"{output} is also an input, and would be lost; write elsewhere")
            if _is_read_from(Path(source), target):
                raise ValueError(f"{output} is part of the input {source}, and would be lost; write elsewhere")


def _is_read_from(source: Path, target: Path) -> bool:
    """Results may be kept beside a checkpoint's or a data set's own files, so only names that are read count."""
    if source.name in ("seq.in", "label"):
        source = source.parent
    if not source.is_dir() or not any(source.samefile(parent) for parent in target.parents):
        return False
    if (source / "checkpoint.json").exists():
        return target.name.startswith(_CHECKPOINT_FILES)
    return target.suffix.lower() not in _NEVER_READ_IN_A_FOLDER
