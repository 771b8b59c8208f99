"""A Hugging Face model as the encoder."""

import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastproto.models import hub
from fastproto.models.base_encoder import Encoder
from fastproto.models.checks import check_positive
from fastproto.models.vector_cache import VectorCache, key_of

if TYPE_CHECKING:
    from fastproto.data import Sentences

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS_AT_ONCE = 1 << 11


class PretrainedEncoder(Encoder):
    """`Sentences` of the model's own token ids, real tokens first → vectors, by its own pooling and normalisation.

    Args:
        name: a folder, or a model on the hub.
        finetune: on, the model's weights are this module's parameters. Off, they are no part of its `state_dict`, and
            results are cached on disk.
        max_length: tokens a text; by default the model's own limit.
        fingerprint: refuse a model with any other content.
    """

    kind = "pretrained"

    def __init__(
        self,
        name: str = DEFAULT_ENCODER,
        finetune: bool = False,
        max_length: int | None = None,
        fingerprint: str | None = None,
    ) -> None:
        super().__init__()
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

    def _run(self, ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        mask = torch.arange(ids.shape[1], device=ids.device) < lengths.to(ids.device).unsqueeze(1)
        padded = ids.masked_fill(~mask, self.tokenizer.pad_token_id or 0)
        return self._held[0].to(ids.device)({"input_ids": padded, "attention_mask": mask.long()})

    def _by_length(self, ids: Tensor, lengths: Tensor, what: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs batches of about equal lengths, and gives each one's row numbers and results."""
        order = lengths.argsort(descending=True, stable=True)
        while len(order):
            longest = max(1, int(lengths[order[0]]))
            alike = int((lengths[order[: max(1, _TOKENS_AT_ONCE // longest)]] >= longest * 3 // 4).sum())
            rows, order = order[: max(1, alike)], order[max(1, alike) :]
            self.encoded += len(rows)
            yield rows, self._run(ids[rows, :longest], lengths[rows].clamp(min=1))[what]

    def _through_cache(
        self, cache: VectorCache, ids: Tensor, lengths: Tensor, what: str, shape: tuple[int, ...]
    ) -> Tensor:
        sizes = lengths.tolist()
        keys = [key_of(what, row[:size]) for row, size in zip(ids.cpu().numpy(), sizes, strict=True)]
        known = cache.get(keys)
        missing = list({key: i for i, key in enumerate(keys) if key not in known}.values())
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            for rows, results in self._by_length(ids[missing], lengths[missing], what):
                pairs = zip((missing[row] for row in rows), results.cpu().numpy(), strict=True)
                fresh = {keys[i]: (x[: sizes[i]] if x.ndim > 1 else x).flatten() for i, x in pairs}
                cache.put(fresh)
                known |= fresh
        out = np.zeros((len(keys), math.prod(shape)), np.float32)
        for row, key in zip(out, keys, strict=True):
            row[: len(known[key])] = known[key]
        return torch.from_numpy(out).to(ids.device)

    def _encode(self, sentences: "Sentences", what: str, shape: tuple[int, ...]) -> Tensor:
        words, mask = sentences.words, sentences.mask != 0
        if (mask[..., 1:] > mask[..., :-1]).any():
            raise ValueError("sentences.mask must have the real tokens first for a pretrained encoder")
        ids, lengths = words.reshape(-1, words.shape[-1]), mask.sum(-1).flatten().cpu()
        if self.cache is not None:
            return self._through_cache(self.cache, ids, lengths, what, shape).view(*words.shape[:-1], *shape)
        out = torch.zeros(len(ids), *shape, device=ids.device)
        for rows, results in self._by_length(ids, lengths, what):
            out[rows, : results.shape[1]] = results.to(out.dtype)
        return out.view(*words.shape[:-1], *shape)

    def forward(self, sentences: "Sentences") -> Tensor:
        return self._encode(sentences, "sentence_embedding", (self.dim,))

    def states(self, sentences: "Sentences", dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        states = self._encode(sentences, "token_embeddings", (sentences.words.shape[-1], self.token_dim))
        return states if dropout is None else dropout(states)

    def finish(self, pooled: Tensor) -> Tensor:
        return functional.normalize(pooled, dim=-1) if self.normalises else pooled
