"""A Hugging Face model as the encoder."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.arguments import argument, check_at_least
from fastproto.data.examples import Example, Examples
from fastproto.data.tokenizer import example_of
from fastproto.data.vocabulary import Sentences
from fastproto.devices import chunk_size, upload
from fastproto.models.batches import Batch
from fastproto.models.encoders import identity, subwords
from fastproto.models.encoders.base import TOKENS_AT_ONCE, Encoder
from fastproto.models.encoders.cache import VectorCache, key_of
from fastproto.models.encoders.language import DEFAULT_ENCODER
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.settings.names import POOLINGS, PRECISIONS

_UNIT_LOGIT_SCALE = 10.0  # on squared distances, which is 20 on cosines
_TOKENS_A_CALL = 1 << 11  # in a call of the network, on a CPU
_LEAST_TOKENS_A_CHUNK = 1 << 16  # the cache is read and written once a chunk


class PretrainedEncoder(Encoder):
    """`Sentences` of the model's own token ids, real tokens first → vectors, by its own pooling and normalisation.

    The sentences are best left on the CPU, where they are sorted by length. The vectors are on the encoder's device.

    They equal those of sentence-transformers, with the model's prompt and `truncate_dim`. A model that states no
    pooling gets the mean of its tokens, and one whose files lack some weights is refused. Word attention and MLMAN get
    the last layer's states. When a model with vectors of unit length is tuned, the loss multiplies the logits of
    heads such as `ProtoHead` by 10, since they could not otherwise be sharp.

    A model that needs more than ids and a mask, such as static embeddings, has `reads_tokens` off. `tokenize` then
    gives its vectors straight away, and it is neither tuned nor cached.

    Args:
        name: a folder, or a model on the hub. One that sentence-transformers has downloaded also loads offline.
        finetune: on, the model's weights are this module's parameters. Off, they are no part of its `state_dict`, and
            results are cached on disk.
        max_length: tokens a text; by default the model's own limit, or 8,192 if it has none.
        fingerprint: refuse a model with any other content.
        precision: "bfloat16" runs the model under autocast. Its weights and results stay float32.
        revision: a commit, branch or tag on the hub. With a `fingerprint` it is only the first place to look.
        whole_pipeline: off, a prompt is always pooled and `truncate_dim` is ignored.
        pooling: "entities" joins the states at the opening markers of a relation's two entities, at unit length. A text
            with no entities, such as a description, joins its first state and its mean state.
    """

    kind = "pretrained"
    takes_leading_dimensions = True
    is_slow = True
    reads_names = True
    max_length: int | None
    _remembered: dict[tuple[int, ...], Tensor] | None = None  # by a text's token ids and its markers' positions

    def __init__(
        self,
        name: str = DEFAULT_ENCODER,
        finetune: bool = False,
        max_length: int | None = None,
        fingerprint: str | None = None,
        precision: str = "float32",
        revision: str | None = None,
        whole_pipeline: bool = True,
        pooling: str = "own",
    ) -> None:
        super().__init__()
        if pooling not in POOLINGS:
            raise ValueError(f"{argument('pooling')} must be one of {', '.join(POOLINGS)}; got {pooling!r}")
        self.pooling = pooling
        self.precision = precision
        name = os.fspath(name)
        self.found = identity.find(name, revision, fingerprint, whole_pipeline)
        self.fingerprint = fingerprint or self.found.fingerprint
        self.name = os.path.abspath(name) if os.path.isdir(name) else name
        self.revision = self.found.place.commit
        self.finetune = finetune
        self.whole_pipeline = whole_pipeline
        self.pipeline = self.found.pipeline  # no module, so a frozen model stays out of `state_dict`
        network = self.pipeline.network
        network.requires_grad_(finetune)
        if finetune:
            self.network = network
        self.reads_tokens = self.pipeline.has_halves
        if self.reads_tokens and whole_pipeline and not finetune:
            self.reads_tokens = self.pipeline.halves_equal_encode()
        self.tokenizer = self.pipeline.tokenizer
        self.normalises = pooling == "entities" or any(type(module).__name__ == "Normalize" for module in network)
        self.cache = VectorCache(self.found.fingerprint) if self.reads_tokens and not finetune else None
        self.encoded = 0  # texts that have been through the network
        if self.reads_tokens:
            self._measure(max_length)
        elif finetune or max_length is not None:
            raise self._has_no_tokens(f"{argument('finetune')} and {argument('max_length')} do not apply")
        elif pooling != "own":
            raise self._has_no_tokens(f"{argument('pooling')} does not apply")
        else:
            self.max_length = None
            self.dim = self.token_dim = self.pipeline.encode(["a text"], self.device).shape[-1]

    def _measure(self, max_length: int | None) -> None:
        limit = self.pipeline.token_limit
        self.max_length = limit if max_length is None else min(max_length, limit)
        check_at_least(1, max_length=self.max_length)
        with torch.no_grad():
            probe = self._run(torch.zeros(1, 2, dtype=torch.long), torch.tensor([2]))
        self.dim = probe["sentence_embedding"][:, : self.pipeline.kept_features].shape[-1]
        self.token_dim = probe["token_embeddings"].shape[-1]
        if self.pooling == "entities":
            self.dim = 2 * self.token_dim

    def _has_no_tokens(self, consequence: str) -> ValueError:
        return ValueError(f"the encoder {self.name} gives only a vector for each whole text, so {consequence}")

    @property
    def settings(self) -> dict[str, Any]:
        names = ["name", "finetune", "max_length", "fingerprint", "revision", "whole_pipeline", "pooling"]
        return {name: getattr(self, name) for name in names}

    def recognise(self, stored: dict[str, Any]) -> None:
        fingerprint = stored.get("fingerprint", self.fingerprint)
        if fingerprint != self.fingerprint and self.found.matches(fingerprint):
            self.fingerprint = fingerprint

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
        return list(self.network.parameters()) if self.finetune else []

    @property
    def logit_scale(self) -> float:
        """Unit vectors cannot grow to sharpen the softmax, and without this the loss would tear them apart instead."""
        return _UNIT_LOGIT_SCALE if self.finetune and self.normalises else 1.0

    def tokenize(self, examples: Examples) -> Batch:
        if not self.reads_tokens:
            self.encoded += len(examples)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
                return self.pipeline.encode(list(map(subwords.with_entities_marked, examples)), self.device)
        sentences = self._ids_of(examples)
        subwords.warn_of_other_language(examples, self.name, self.tokenizer, self.unknown_share(sentences))
        return sentences

    def _ids_of(self, examples: Examples) -> Sentences:
        limit = self.max_length or self.pipeline.token_limit
        return subwords.subword_ids(examples, self.pipeline, limit, find_markers=self.pooling == "entities")

    def description_row(self, text: str, among_relations: bool) -> Example:
        return example_of(text)

    def as_read(self, example: Example) -> Example:
        if not self.reads_tokens:
            return example
        (ids,) = self._ids_of([example]).words.tolist()
        return Example(tuple(self.tokenizer.convert_ids_to_tokens(ids)), example.label)

    def token_counts(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.pipeline.ids(texts, self.pipeline.token_limit + 1)))

    def unknown_share(self, batch: Batch) -> float:
        if not self.reads_tokens:
            return 0.0
        return float((batch.words[batch.mask].numpy() == self.tokenizer.unk_token_id).mean())

    def placed(self, batch: Sentences) -> Sentences:
        """They stay on the CPU, where they are sorted by length."""
        return batch

    def chunks(self, batch: Batch) -> Sequence[Tensor | slice]:
        """The longest come first, so that a chunk's texts are of about one length."""
        if not self.reads_tokens:
            return [slice(None)]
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
        with self._autocast():
            return self.pipeline.run(ids, lengths, self.device)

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
        if self.pipeline.constants.get("prompt_length"):
            kind += " after a prompt"
        sizes = lengths.tolist()
        keys = [key_of(kind, row[:size]) for row, size in zip(ids.numpy(), sizes, strict=True)]
        known = cache.get(keys)
        missing = list({key: i for i, key in enumerate(keys) if key not in known}.values())
        fresh = {}
        with torch.inference_mode():
            batches = list(self._by_length(ids[missing], lengths[missing], output))
        for rows, results in batches:
            for row, result in zip(rows.tolist(), results.float().cpu().numpy(), strict=True):
                text = missing[row]
                fresh[keys[text]] = (result[: sizes[text]] if result.ndim > 1 else result).flatten()
        if fresh:
            cache.put(fresh)
        known |= fresh
        out = np.zeros((len(keys), math.prod(shape)), np.float32)
        for out_row, key in zip(out, keys, strict=True):
            numbers = known[key][: len(out_row)]  # `truncate_dim` may keep only the first
            out_row[: len(numbers)] = numbers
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
                out[upload(rows, self.device), : results.shape[1]] = results[:, : shape[0]].to(out.dtype)
        return out.view(*words.shape[:-1], *shape)

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """A frozen model has its cache instead."""
        self._remembered = {} if self.finetune else None
        try:
            yield
        finally:
            self._remembered = None

    def forward(self, sentences: Batch) -> Tensor:
        if not self.reads_tokens:
            return upload(sentences, self.device)
        if self._remembered is not None and sentences.words.dim() == 2 and len(sentences.words):
            return self._recalled(sentences, self._remembered)
        return self._vectors(sentences)

    def _recalled(self, sentences: Sentences, remembered: dict[tuple[int, ...], Tensor]) -> Tensor:
        on_cpu = sentences.to("cpu")
        markers = [x.tolist() for x in (on_cpu.head, on_cpu.tail) if x is not None]
        rows = zip(on_cpu.words.tolist(), on_cpu.mask.count_nonzero(1).tolist(), *markers, strict=True)
        keys = [(*positions, *ids[:length]) for ids, length, *positions in rows]
        missing = [row for row, key in enumerate(keys) if key not in remembered]
        if missing:
            remembered.update(zip([keys[row] for row in missing], self._vectors(on_cpu.select(missing)), strict=True))
        return torch.stack([remembered[key] for key in keys])

    def _vectors(self, sentences: Sentences) -> Tensor:
        if self.pooling == "entities":
            return self._at_markers(sentences)
        return self._encode(sentences, "sentence_embedding", (self.dim,))

    def _at_markers(self, sentences: Sentences) -> Tensor:
        if sentences.head is None or sentences.tail is None:
            raise ValueError("sentences needs the positions of its entity markers, which `tokenize` gives")
        states = self.states(sentences)
        markers = upload(torch.stack([sentences.head, sentences.tail], -1), states.device)
        at_head, at_tail = states.take_along_dim(markers.clamp(min=0).unsqueeze(-1), -2).unbind(-2)
        means = masked_avg_pool(states, upload(sentences.mask, states.device))
        is_plain_text = markers[..., :1] < 0
        return self.finish(torch.cat([at_head, torch.where(is_plain_text, means, at_tail)], -1))

    def states(self, sentences: Sentences, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        if not self.reads_tokens:
            raise self._has_no_tokens("word attention and MLMAN cannot use it")
        states = self._encode(sentences, "token_embeddings", (sentences.words.shape[-1], self.token_dim))
        return states if dropout is None else dropout(states)

    def finish(self, pooled: Tensor) -> Tensor:
        return functional.normalize(pooled, dim=-1) if self.normalises else pooled
