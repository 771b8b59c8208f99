"""What the checks of the Triton kernels found, kept on disk so that each is run once for each kind of card.

A verdict is one small JSON file. Its folder is named after all that could change it: the card, the compiler, and the
source of the kernels. The files are disposable.
"""

import functools
import hashlib
import importlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fastproto.settings.cache import cache_folder

PASSED = "passed"
KILLED = "the process died during its check"
_STARTED = "started"
_SECONDS_TO_WAIT = 600  # for another process that is running the same check


class Variant(NamedTuple):
    """All about a call that decides which binaries it runs. It is made of what JSON can hold."""

    op: str
    sizes: dict[str, int]  # those that are compiled in
    dtypes: list[str | None]  # of each input; None for one that is left out
    options: list[str | int]
    tf32: bool
    saves: bool  # whether forward keeps something for backward
    needs: list[bool] | None  # the gradients that backward gives; None for forward

    def __str__(self) -> str:
        dtypes = dict.fromkeys(name for name in self.dtypes if name and "float" in name)
        sizes = [f"{axis}={size}" for axis, size in self.sizes.items()]
        words = [self.op.lstrip("_"), "backward" if self.needs else "forward", *sizes, *map(str, self.options)]
        return " ".join([*words, *dtypes, *["TF32"] * self.tf32])


class Verdict(NamedTuple):
    variant: Variant
    finding: str  # PASSED, or what is wrong


@functools.cache
def card_of(device: torch.device) -> str | None:
    """What runs the kernels. None where they give no result, because they are only compiled or counted."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name} ({gpu.gcnArchName if torch.version.hip else f'{gpu.major}.{gpu.minor}'})"
    is_interpreted = device.type == "cpu" and importlib.import_module("triton").knobs.runtime.interpret
    return "Triton's interpreter" if is_interpreted else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


@functools.cache
def _source_digest() -> str:
    paths = sorted((Path(__file__).parents[1] / "kernels").rglob("*.py"))
    return _digest(*(path.read_text(encoding="utf-8") for path in paths))


def _folder(card: str) -> Path | None:
    try:
        cache = cache_folder()
    except RuntimeError:  # the user has no home folder
        return None
    compiler = importlib.import_module("triton").__version__, os.environ.get("TRITON_PTXAS_PATH")
    return None if cache is None else cache / "verdicts" / _digest(card, compiler, _source_digest())


def _path(card: str, variant: Variant) -> Path | None:
    folder = _folder(card)
    return None if folder is None else folder / f"{_digest(variant)}.json"


def _read(path: Path | None) -> Verdict | None:
    """None for a file that is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        if path is not None:
            record = json.loads(path.read_bytes())
            variant = Variant(**record["variant"])
            if path.stem == _digest(variant) and isinstance(record["finding"], str):
                return Verdict(variant, record["finding"])
    return None


def _write(path: Path, verdict: Verdict) -> None:
    """Only the holder of the lock calls it. What cannot be written must not be left standing as "started"."""
    draft = path.with_suffix(".partial")
    try:
        draft.write_text(json.dumps({"variant": verdict.variant._asdict(), "finding": verdict.finding}))
        draft.replace(path)
    except OSError:
        _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def known_finding(card: str, variant: Variant) -> str | None:
    """The finding of a check that has ended."""
    verdict = _read(_path(card, variant))
    return None if verdict is None or verdict.finding == _STARTED else verdict.finding


def settle(card: str, variant: Variant, check: Callable[[], str], renews: bool = False) -> str:
    """The stored finding, or else that of `check`, which is then stored. If `check` raises, nothing is stored.

    A check holds a lock, and writes "started" first. So whoever gets the lock and reads that word knows that the
    process died, and other ranks wait for the verdict instead of checking again.
    """
    import filelock

    path = _path(card, variant)
    if path is None:
        return check()
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=_SECONDS_TO_WAIT))
            can_write = True
        except (OSError, NotImplementedError):
            can_write = False
        stored = None if renews else _read(path)
        if stored is not None:
            finding = KILLED if stored.finding == _STARTED else stored.finding
        elif can_write:
            _write(path, Verdict(variant, _STARTED))
            try:
                finding = check()
            except BaseException:
                _remove(path)
                raise
        else:
            finding = check()
        if can_write:
            _write(path, Verdict(variant, finding))
        return finding


def stored(card: str) -> list[Verdict]:
    """All the verdicts on this card, for this Triton and these kernels."""
    folder = _folder(card)
    found = [verdict for path in (folder.glob("*.json") if folder else ()) if (verdict := _read(path))]
    unfinished = "its check is running, or the process died during it"
    found = [Verdict(variant, unfinished if finding == _STARTED else finding) for variant, finding in found]
    return sorted(found, key=lambda verdict: str(verdict.variant))
