"""A Hugging Face model as the encoder."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastproto.devices import chunk_size, upload
from fastproto.models import hub
from fastproto.models.base_encoder import Encoder
from fastproto.models.checks import check_positive
from fastproto.models.vector_cache import VectorCache, key_of

if TYPE_CHECKING:
    from fastproto.data import Sentences

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = ("float32", "bfloat16")
_TOKENS_AT_ONCE = 1 << 11  # on a CPU


class PretrainedEncoder(Encoder):
    """`Sentences` of the model's own token ids, real tokens first → vectors, by its own pooling and normalisation.

    The sentences are best left on the CPU, where they are sorted by length. The vectors are on the encoder's device.

    Args:
        name: a folder, or a model on the hub.
        finetune: on, the model's weights are this module's parameters. Off, they are no part of its `state_dict`, and
            results are cached on disk.
        max_length: tokens a text; by default the model's own limit.
        fingerprint: refuse a model with any other content.
        precision: "bfloat16" runs the model under autocast. Its weights and results stay float32.
    """

    kind = "pretrained"

    def __init__(
        self,
        name: str = DEFAULT_ENCODER,
        finetune: bool = False,
        max_length: int | None = None,
        fingerprint: str | None = None,
        precision: str = "float32",
    ) -> None:
        super().__init__()
        self.precision = precision
        name = os.fspath(name)
        folder = hub.locate(name)
        self.name, self.finetune = os.path.abspath(name) if os.path.isdir(name) else name, finetune
        self.fingerprint = hub.fingerprint(folder)
        if fingerprint not in (None, self.fingerprint):
            raise ValueError(
                f"the encoder {name!r} differs from the one that this model was made with; --encoder names that one"
            )
        network = hub.load(name, folder)
        self._held = [network]  # in a list, it is no submodule
        if finetune:
            self.network = network
        network.requires_grad_(finetune)
        self.tokenizer, self.prompt = network.tokenizer, network.prompts.get(network.default_prompt_name) or ""
        limit = min(network.max_seq_length or 512, 8192)
        self.max_length = limit if max_length is None else min(max_length, limit)
        check_positive(max_length=self.max_length)
        self.normalises = any(type(module).__name__ == "Normalize" for module in network)
        self.cache = None if finetune else VectorCache(self.fingerprint)
        self.encoded = 0  # texts that have been through the network
        with torch.no_grad():
            probe = self._run(torch.zeros(1, 2, dtype=torch.long), torch.tensor([2]))
        self.dim, self.token_dim = probe["sentence_embedding"].shape[-1], probe["token_embeddings"].shape[-1]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "finetune", "max_length", "fingerprint")}

    @property
    def precision(self) -> str:
        """It says how the model runs and not what it is, so like the device it is no part of `settings`."""
        return self._precision

    @precision.setter
    def precision(self, name: str) -> None:
        if name not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {name!r}")
        self._precision = name

    def _autocast(self) -> AbstractContextManager[Any]:
        """A caller's own autocast reaches a model that is being tuned, but must not change what is cached."""
        if self.precision == "bfloat16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext() if self.cache is None else torch.autocast(self.device.type, enabled=False)

    def _run(self, ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """Takes tensors on the CPU."""
        mask = torch.arange(ids.shape[1]) < lengths.unsqueeze(1)
        padded = ids.masked_fill(~mask, self.tokenizer.pad_token_id or 0)
        features = {"input_ids": upload(padded, self.device), "attention_mask": upload(mask.long(), self.device)}
        with self._autocast():
            return self._held[0].to(self.device)(features)

    def _by_length(self, ids: Tensor, lengths: Tensor, what: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs batches of about equal lengths, and gives each one's row numbers and results."""
        tokens = chunk_size(_TOKENS_AT_ONCE, self.device)
        order = lengths.argsort(descending=True, stable=True)
        while len(order):
            longest = max(1, int(lengths[order[0]]))
            alike = int((lengths[order[: max(1, tokens // longest)]] >= longest * 3 // 4).sum())
            rows, order = order[: max(1, alike)], order[max(1, alike) :]
            self.encoded += len(rows)
            yield rows, self._run(ids[rows, :longest], lengths[rows].clamp(min=1))[what]

    @torch.no_grad()
    def _through_cache(
        self, cache: VectorCache, ids: Tensor, lengths: Tensor, what: str, shape: tuple[int, ...]
    ) -> Tensor:
        """All batches are queued before any is read back, and the cache is written once."""
        kind = what if self.precision == "float32" else f"{what} in {self.precision}"
        sizes = lengths.tolist()
        keys = [key_of(kind, row[:size]) for row, size in zip(ids.numpy(), sizes, strict=True)]
        known = cache.get(keys)
        missing = list({key: i for i, key in enumerate(keys) if key not in known}.values())
        fresh = {}
        for rows, results in list(self._by_length(ids[missing], lengths[missing], what)):
            for row, result in zip(rows.tolist(), results.float().cpu().numpy(), strict=True):
                text = missing[row]
                fresh[keys[text]] = (result[: sizes[text]] if result.ndim > 1 else result).flatten()
        if fresh:
            cache.put(fresh)
        known |= fresh
        out = np.zeros((len(keys), math.prod(shape)), np.float32)
        for out_row, key in zip(out, keys, strict=True):
            out_row[: len(known[key])] = known[key]
        return upload(torch.from_numpy(out), self.device)

    def _encode(self, sentences: "Sentences", what: str, shape: tuple[int, ...]) -> Tensor:
        words, mask = sentences.words.cpu(), sentences.mask.cpu() != 0
        if (mask[..., 1:] > mask[..., :-1]).any():
            raise ValueError("sentences.mask must have the real tokens first for a pretrained encoder")
        ids, lengths = words.reshape(-1, words.shape[-1]), mask.sum(-1).flatten()
        if self.cache is not None:
            out = self._through_cache(self.cache, ids, lengths, what, shape)
        else:
            out = torch.zeros(len(ids), *shape, device=self.device)
            for rows, results in self._by_length(ids, lengths, what):
                out[upload(rows, self.device), : results.shape[1]] = results.to(out.dtype)
        return out.view(*words.shape[:-1], *shape)

    def forward(self, sentences: "Sentences") -> Tensor:
        return self._encode(sentences, "sentence_embedding", (self.dim,))

    def states(self, sentences: "Sentences", dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        states = self._encode(sentences, "token_embeddings", (sentences.words.shape[-1], self.token_dim))
        return states if dropout is None else dropout(states)

    def finish(self, pooled: Tensor) -> Tensor:
        return functional.normalize(pooled, dim=-1) if self.normalises else pooled
