"""Finds a Hugging Face model: in a folder, on the hub, or in the hub's cache."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CONFIGURATIONS = ["modules.json", "config.json"]  # every model has one of them


@dataclass(frozen=True)
class Place:
    """One version of a model.

    Attributes:
        folder: where its files are, or will be once they are downloaded. In the hub's cache, its name is the commit.
        repository: None for a folder of the user's.
        on_hub: the names of the files that can be downloaded. With none, the folder is all there is.
    """

    folder: Path
    repository: str | None = None
    on_hub: frozenset[str] = frozenset()

    @property
    def commit(self) -> str | None:
        return self.repository and self.folder.name

    @property
    def in_cache(self) -> dict[str, Any]:
        """The arguments that name this version to the hub's client."""
        return {"repo_id": self.repository, "revision": self.commit, "cache_dir": str(self.folder.parents[2])}

    def has(self, file: Path) -> bool:
        return file.as_posix() in self.on_hub or (self.folder / file).exists()

    def read(self, file: Path) -> bytes:
        if not (self.folder / file).exists():
            from huggingface_hub import hf_hub_download

            hf_hub_download(filename=file.as_posix(), **self.in_cache)
        return (self.folder / file).read_bytes()


def check_installed() -> None:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ValueError(
            "a pretrained encoder needs an extra: pip install 'fastproto-torch[encoders]', or '.[encoders]' in a "
            "checkout"
        )


def locate(name: str, revision: str | None = None, ask_hub: bool = True) -> Place:
    """A folder, or a model on the hub. A name with no owner is looked for among sentence-transformers' first."""
    check_installed()
    if os.path.isdir(name):
        return Place(Path(name))
    from huggingface_hub import HfApi, constants

    repositories = [name] if "/" in name else [f"sentence-transformers/{name}", name]
    reason = "it is not in the cache"
    # The hub comes first, since another library may have left a copy without the pooling.
    for repository in repositories if ask_hub else []:
        try:
            model = HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            _note_commit(repository, revision, model)
        except Exception as error:  # each version of the client, and of its HTTP library, has errors of its own
            reason = _first_line(error)
            continue
        cache = Path(_caches()[0], "models--" + repository.replace("/", "--"))
        files = frozenset(file.rfilename for file in model.siblings)
        return Place(cache / "snapshots" / model.sha, repository, files)
    for repository in repositories:
        for file in _CONFIGURATIONS:
            if found := _cached(repository, file, revision):
                return Place(Path(found).parent, repository)
    raise ValueError(f"the encoder {name!r} is neither a folder nor a model that can be downloaded ({reason})")


def _caches() -> list[str]:
    """Downloads go to the first, as those of sentence-transformers do."""
    from huggingface_hub import constants

    return list(filter(None, [os.environ.get("SENTENCE_TRANSFORMERS_HOME"), constants.HF_HUB_CACHE]))


def _cached(repository: str, file: str, revision: str | None = None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    for cache in _caches():
        with suppress(ValueError):  # it is no valid name
            if isinstance(found := try_to_load_from_cache(repository, file, cache, revision), str):
                return found
    return None


def _note_commit(repository: str, revision: str | None, model: Any) -> None:
    """Downloading a file by a branch's name tells the cache where that branch is, so that it can serve offline."""
    from huggingface_hub import hf_hub_download

    for file in [x.rfilename for x in model.siblings if x.rfilename in _CONFIGURATIONS][:1]:
        hf_hub_download(repository, file, revision=revision, cache_dir=_caches()[0])


def places_to_look(name: str, revision: str | None) -> Iterator[Place]:
    """Where a model that was stored with this revision may be now. The hub is asked only if the cache fails."""
    if revision is not None and not os.path.isdir(name):
        for ask_hub in (False, True):
            with suppress(ValueError):
                yield locate(name, revision, ask_hub)
    latest = locate(name)
    yield latest
    if latest.repository is not None:
        others = set(latest.folder.parent.glob("*")) - {latest.folder}
        yield from (Place(folder, latest.repository) for folder in sorted(others))


@functools.cache
def tokenizer_of(name: str) -> Any:
    """The `tokenizers.Tokenizer` of a model on the hub, without its weights."""
    check_installed()
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        file = _cached(name, "tokenizer.json") or hf_hub_download(name, "tokenizer.json", cache_dir=_caches()[0])
        tokenizer = Tokenizer.from_file(file)
    except Exception as error:
        raise ValueError(f"the encoder {name!r} cannot be downloaded ({_first_line(error)})") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:200]
