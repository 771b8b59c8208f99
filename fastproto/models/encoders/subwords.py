"""From examples to the token ids of a Hugging Face tokenizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.data.examples import Example
from fastproto.data.vocabulary import Sentences

_TEXTS_AT_ONCE = 4096
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_LAST_LATIN_CHARACTER = "\u036f"


def _with_entities_marked(example: Example) -> str:
    """The head entity between @ signs and the tail between # signs, which every vocabulary has."""
    if example.head is None or example.tail is None:
        return example.as_text()
    tokens = list(example.tokens)
    for (first, end), sign in [(example.head, "@"), (example.tail, "#")]:
        tokens[first] = f"{sign} {tokens[first]}"
        tokens[end - 1] += f" {sign}"
    return " ".join(tokens)


def subword_ids(examples: Sequence[Example], tokenizer: Any, prompt: str, limit: int) -> Sentences:
    """At most `limit` ids for each example. A long relation is cut around its entities."""

    def tokenize(some: Sequence[Example], **options: Any) -> list[list[int]]:
        texts = [prompt + _with_entities_marked(example) for example in some]
        return tokenizer(texts, verbose=False, **options)["input_ids"]

    rows = []
    for start in range(0, len(examples), _TEXTS_AT_ONCE):
        rows += tokenize(examples[start : start + _TEXTS_AT_ONCE], truncation=False)
    for i, example in enumerate(examples):
        while len(rows[i]) > limit and example.head and len(example.tokens) > 2:
            example = example.cut(max(2, len(example.tokens) * limit // len(rows[i])))
            (rows[i],) = tokenize([example], truncation=False)
        if len(rows[i]) > limit:
            (rows[i],) = tokenize([example], truncation=True, max_length=limit)
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    return Sentences(torch.from_numpy(ids), torch.from_numpy(mask))


def warn_of_other_language(examples: Sequence[Example], name: str, tokenizer: Any, unknown_share: float) -> None:
    """The English MiniLM spells other scripts letter by letter, so its share of unknown tokens does not show them."""
    sample = examples[:: -(-len(examples) // 200)]
    letters = [c for example in sample for c in example.as_text()[:200] if c.isalpha()]
    is_other_script = sum(c > _LAST_LATIN_CHARACTER for c in letters) > len(letters) / 3
    is_english_minilm = "MiniLM" in name and len(tokenizer) < 31_000
    if unknown_share > 0.1 or (is_english_minilm and is_other_script):
        remedy = argument("encoder", _MULTILINGUAL_ENCODER)
        warnings.warn(f"the encoder {name} knows little of this language; try {remedy}", stacklevel=2)
