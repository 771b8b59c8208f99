"""From examples to what an encoder reads, and to what a model makes of them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastproto.data import Embedded, Example, Sentences, Vocabulary
from fastproto.data.vocabulary import unknown_share
from fastproto.devices import chunk_size, upload
from fastproto.models import CNNEncoder, Model, PretrainedEncoder
from fastproto.models.base_encoder import Encoder, Vectors
from fastproto.models.model import Encoded
from fastproto.models.prepared import rows_of

Inputs = Any  # `Sentences` or `Vectors`
Examples = Sequence[Any]  # of `Example` or of `Embedded`

_TOKENS_AT_ONCE = 1 << 14
_BYTES_KEPT = 1 << 31


def are_vectors(examples: Examples) -> bool:
    kinds = {isinstance(example, Embedded) for example in examples}
    if len(kinds) != 1:
        raise ValueError("the examples mix texts with ready-made vectors" if kinds else "there are no examples")
    return kinds.pop()


def inputs_of(examples: Examples, encoder: Encoder, vocabulary: Vocabulary) -> tuple[Inputs, float]:
    """Also returns the share of tokens that the encoder does not know."""
    if are_vectors(examples):
        sizes = {len(example.vector) for example in examples}
        if encoder.kind != "vectors" or sizes != {encoder.dim}:
            takes = f"vectors of {encoder.dim} features" if encoder.kind == "vectors" else "texts"
            raise ValueError(f"the model takes {takes}, and these are vectors of {max(sizes - {encoder.dim} or sizes)}")
        return Vectors(torch.from_numpy(np.stack([example.vector for example in examples]))), 0.0
    if isinstance(encoder, PretrainedEncoder):
        return _token_ids(examples, encoder)
    if not isinstance(encoder, CNNEncoder):
        raise ValueError(f"the model takes ready-made vectors of {encoder.dim} features, and these are texts")
    sentences = vocabulary.encode(examples, encoder.max_length)
    return sentences, unknown_share(sentences)


def _marked(example: Example) -> str:
    """The head entity between @ signs and the tail between # signs, which every vocabulary has."""
    if example.head is None or example.tail is None:
        return example.text or " ".join(example.tokens)
    tokens = list(example.tokens)
    for (first, end), sign in [(example.head, "@"), (example.tail, "#")]:
        tokens[first] = f"{sign} {tokens[first]}"
        tokens[end - 1] += f" {sign}"
    return " ".join(tokens)


def _token_ids(examples: Sequence[Example], encoder: PretrainedEncoder) -> tuple[Sentences, float]:
    limit = encoder.max_length

    def tokenize(some: Sequence[Example], **options: Any) -> list[list[int]]:
        return encoder.tokenizer([encoder.prompt + _marked(x) for x in some], verbose=False, **options)["input_ids"]

    rows = [row for i in range(0, len(examples), 4096) for row in tokenize(examples[i : i + 4096], truncation=False)]
    for i, example in enumerate(examples):
        while len(rows[i]) > limit and example.head and len(example.tokens) > 2:  # keeps both entities
            example = example.cut(max(2, len(example.tokens) * limit // len(rows[i])))
            rows[i] = tokenize([example], truncation=False)[0]
        if len(rows[i]) > limit:
            rows[i] = tokenize([example], truncation=True, max_length=limit)[0]
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    unknown = float((ids[mask] == encoder.tokenizer.unk_token_id).mean())
    letters = [c for example in examples[:: -(-len(examples) // 200)] for c in _marked(example)[:200] if c.isalpha()]
    if unknown > 0.1 or (
        len(encoder.tokenizer) < 31_000
        and "MiniLM" in encoder.name
        and sum(c > "\u036f" for c in letters) > len(letters) / 3
    ):
        warnings.warn(
            f"the encoder {encoder.name} knows little of this language; try "
            "--encoder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            stacklevel=2,
        )
    return Sentences(torch.from_numpy(ids), torch.from_numpy(mask)), unknown


def placed(inputs: Inputs, encoder: Encoder) -> Inputs:
    """The inputs where the encoder reads them, without a wait. A pretrained one sorts them on the CPU."""
    if isinstance(encoder, PretrainedEncoder):
        return inputs
    return type(inputs)(*(x if x is None else upload(x, encoder.device) for x in inputs))


@torch.no_grad()
def encode_all(model: Model, inputs: Inputs, advance: Callable[[int], Any] = int) -> Encoded:
    """A few at a time. A pretrained encoder gets the longest first, so that a batch is of about one length."""
    if isinstance(inputs, Vectors):
        return model.for_reuse(model.encode(inputs))  # type: ignore[arg-type]
    (count, T), pretrained = inputs.words.shape, isinstance(model.encoder, PretrainedEncoder)
    tokens = max(chunk_size(_TOKENS_AT_ONCE, model.encoder.device), 4 * _TOKENS_AT_ONCE if pretrained else 0)
    size = max(1, tokens // T)
    runs: Any = [slice(start, start + size) for start in range(0, count, size)]
    if pretrained and count > size:
        runs = inputs.mask.sum(1).argsort(descending=True, stable=True).split(size)
    encoded: Encoded = ()
    for rows in runs:
        parts = model.for_reuse(model.encode(inputs.select(rows)))
        advance(len(parts[0]))
        if count <= size:
            return parts
        encoded = encoded or tuple(x.new_empty(count, *x.shape[1:]) for x in parts)
        for whole, part in zip(encoded, parts, strict=True):
            whole[rows if isinstance(rows, slice) else upload(rows, whole.device)] = part
    return encoded


class RowEncoder:
    """Gives the encoding of any rows. All are encoded now, unless fewer will be `asked` for or they would not fit."""

    def __init__(self, model: Model, inputs: Inputs, asked: int, bar: Callable[[int], Any] | None = None) -> None:
        self.model, self.inputs, count = model, inputs, len(inputs[0])
        self.numbers = sum(x.numel() for x in encode_all(model, inputs.select(slice(1))))  # of a row
        self.whole: Encoded = ()
        if isinstance(inputs, Vectors) or (asked >= count and 4 * count * self.numbers <= _BYTES_KEPT):
            self.whole = encode_all(model, inputs, bar or int)

    def __call__(self, rows: Tensor) -> Encoded:
        if self.whole:
            rows = upload(rows, self.whole[0].device)
            return tuple(rows_of(x, rows) for x in self.whole)
        rows = upload(rows, self.inputs[0].device)
        return tuple(x.unflatten(0, rows.shape) for x in encode_all(self.model, self.inputs.select(rows.flatten())))


def concatenated(first: Encoded, second: Encoded) -> Encoded:
    """Token states are padded to the longer sentences."""

    def padded(x: Tensor, other: Tensor) -> Tensor:
        return functional.pad(x, (0, 0) * (x.dim() - 2) + (0, max(0, other.shape[1] - x.shape[1])))

    return tuple(torch.cat([padded(x, y), padded(y, x)]) for x, y in zip(first, second, strict=True))
