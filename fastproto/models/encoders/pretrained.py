"""A Hugging Face model as the encoder."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.arguments import argument, check_at_least
from fastproto.data.examples import Examples
from fastproto.data.vocabulary import Sentences
from fastproto.devices import chunk_size, upload
from fastproto.models.encoders import hub, subwords
from fastproto.models.encoders.base import TOKENS_AT_ONCE, Encoder
from fastproto.models.encoders.cache import VectorCache, key_of

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = ("float32", "bfloat16")
_TOKENS_A_CALL = 1 << 11  # in a call of the network, on a CPU
_LEAST_TOKENS_A_CHUNK = 1 << 16  # the cache is read and written once a chunk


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
    takes_leading_dimensions = True
    is_slow = True
    _precision = "float32"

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
        self.name = os.path.abspath(name) if os.path.isdir(name) else name
        self.finetune = finetune
        self.fingerprint = hub.fingerprint(folder)
        if fingerprint not in (None, self.fingerprint):
            raise ValueError(
                f"the encoder {name!r} differs from the one that this model was made with; "
                f"{argument('encoder')} names that one"
            )
        network = hub.load(name, folder)
        self._held = [network]  # inside a list it is no submodule, so a frozen model stays out of `state_dict`
        if finetune:
            self.network = network
        network.requires_grad_(finetune)
        self.tokenizer = network.tokenizer
        self.prompt = network.prompts.get(network.default_prompt_name) or ""
        limit = min(network.max_seq_length or 512, 8192)
        self.max_length = limit if max_length is None else min(max_length, limit)
        check_at_least(1, max_length=self.max_length)
        self.normalises = any(type(module).__name__ == "Normalize" for module in network)
        self.cache = None if finetune else VectorCache(self.fingerprint)
        self.encoded = 0  # texts that have been through the network
        with torch.no_grad():
            probe = self._run(torch.zeros(1, 2, dtype=torch.long), torch.tensor([2]))
        self.dim = probe["sentence_embedding"].shape[-1]
        self.token_dim = probe["token_embeddings"].shape[-1]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "finetune", "max_length", "fingerprint")}

    @property
    def precision(self) -> str:
        """Like the device, it is chosen for each run, and is no part of `settings`."""
        return self._precision

    @precision.setter
    def precision(self, name: str) -> None:
        if name not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {name!r}")
        self._precision = name

    def set_precision(self, precision: str) -> None:
        self.precision = precision

    @property
    def display_name(self) -> str:
        return self.name

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self._held[0].parameters()) if self.finetune else []

    def tokenize(self, examples: Examples) -> Sentences:
        sentences = subwords.subword_ids(examples, self.tokenizer, self.prompt, self.max_length)
        subwords.warn_of_other_language(examples, self.name, self.tokenizer, self.unknown_share(sentences))
        return sentences

    def unknown_share(self, batch: Sentences) -> float:
        return float((batch.words[batch.mask].numpy() == self.tokenizer.unk_token_id).mean())

    def placed(self, batch: Sentences) -> Sentences:
        """They stay on the CPU, where they are sorted by length."""
        return batch

    def chunks(self, batch: Sentences) -> Sequence[Tensor | slice]:
        """The longest come first, so that a chunk's texts are of about one length."""
        count, T = batch.words.shape
        size = max(1, max(chunk_size(TOKENS_AT_ONCE, self.device), _LEAST_TOKENS_A_CHUNK) // T)
        if count <= size:
            return [slice(None)]
        return batch.mask.sum(1).argsort(descending=True, stable=True).split(size)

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

    def _by_length(self, ids: Tensor, lengths: Tensor, output: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs batches of about equal lengths, and gives each one's row numbers and results."""
        tokens = chunk_size(_TOKENS_A_CALL, self.device)
        order = lengths.argsort(descending=True, stable=True)
        while len(order):
            longest = max(1, int(lengths[order[0]]))
            alike = int((lengths[order[: max(1, tokens // longest)]] >= longest * 3 // 4).sum())
            rows, order = order.tensor_split([max(1, alike)])
            self.encoded += len(rows)
            yield rows, self._run(ids[rows, :longest], lengths[rows].clamp(min=1))[output]

    @torch.no_grad()
    def _through_cache(
        self, cache: VectorCache, ids: Tensor, lengths: Tensor, output: str, shape: tuple[int, ...]
    ) -> Tensor:
        """All batches are queued before any is read back, and the cache is written once."""
        kind = output if self.precision == "float32" else f"{output} in {self.precision}"
        sizes = lengths.tolist()
        keys = [key_of(kind, row[:size]) for row, size in zip(ids.numpy(), sizes, strict=True)]
        known = cache.get(keys)
        missing = list({key: i for i, key in enumerate(keys) if key not in known}.values())
        fresh = {}
        for rows, results in list(self._by_length(ids[missing], lengths[missing], output)):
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

    def _encode(self, sentences: Sentences, output: str, shape: tuple[int, ...]) -> Tensor:
        """`output` names the network's output, and `shape` is that of one sentence's."""
        words = sentences.words.cpu()
        mask = sentences.mask.cpu() != 0
        if (mask[..., 1:] > mask[..., :-1]).any():
            raise ValueError("sentences.mask must have the real tokens first for a pretrained encoder")
        ids = words.reshape(-1, words.shape[-1])
        lengths = mask.sum(-1).flatten()
        if self.cache is not None:
            out = self._through_cache(self.cache, ids, lengths, output, shape)
        else:
            out = torch.zeros(len(ids), *shape, device=self.device)
            for rows, results in self._by_length(ids, lengths, output):
                out[upload(rows, self.device), : results.shape[1]] = results.to(out.dtype)
        return out.view(*words.shape[:-1], *shape)

    def forward(self, sentences: Sentences) -> Tensor:
        return self._encode(sentences, "sentence_embedding", (self.dim,))

    def states(self, sentences: Sentences, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        states = self._encode(sentences, "token_embeddings", (sentences.words.shape[-1], self.token_dim))
        return states if dropout is None else dropout(states)

    def finish(self, pooled: Tensor) -> Tensor:
        return functional.normalize(pooled, dim=-1) if self.normalises else pooled
