"""From examples to the token ids of a Hugging Face tokenizer."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.data.examples import Example
from fastproto.data.vocabulary import Sentences
from fastproto.models.encoders.cuts import note_cuts
from fastproto.models.encoders.language import MULTILINGUAL_ENCODER
from fastproto.models.encoders.pipeline import Pipeline

_SPARE_TOKENS = 128  # more than a word has, so that cutting through one changes no token that is read
_LONG_RUN = re.compile(r"\S{100,}|\s{100,}")
_LAST_LATIN_CHARACTER = "\u036f"


def with_entities_marked(example: Example) -> str:
    """The head entity between @ signs and the tail between # signs, which every vocabulary has."""
    if example.head is None or example.tail is None:
        return example.as_text()
    return " ".join(_marked_tokens(example))


def _marked_tokens(example: Example) -> list[str]:
    tokens = list(example.tokens)
    for span, sign in [(example.head, "@"), (example.tail, "#")]:
        if span is not None:
            tokens[span[0]] = f"{sign} {tokens[span[0]]}"
            tokens[span[1] - 1] += f" {sign}"
    return tokens


def subword_ids(examples: Sequence[Example], pipeline: Pipeline, limit: int, find_markers: bool = False) -> Sentences:
    """At most `limit` ids for each example. A long relation is cut around its entities.

    With `find_markers`, `head` and `tail` are the positions of the entities' opening signs, or −1 in a plain text.
    """
    examples = list(examples)
    texts = [_part_that_is_read(with_entities_marked(example), pipeline, limit) for example in examples]
    rows = pipeline.ids(texts, limit)
    full = [i for i, row in enumerate(rows) if len(row) >= limit]
    cut = [
        i for i, row in zip(full, pipeline.ids([texts[i] for i in full], limit + 1), strict=True) if len(row) > limit
    ]
    for i in cut:
        if examples[i].head is not None:
            examples[i] = _cut_around_entities(examples[i], pipeline, limit)
            (rows[i],) = pipeline.ids([with_entities_marked(examples[i])], limit)
    note_cuts(cut, len(examples), limit)
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    markers = _marker_positions(examples, rows, pipeline, limit) if find_markers else ()
    return Sentences(torch.from_numpy(ids), torch.from_numpy(mask), *markers)


def _marker_positions(
    examples: Sequence[Example], rows: Sequence[np.ndarray], pipeline: Pipeline, limit: int
) -> tuple[torch.Tensor, ...]:
    """A marker stands where a sentence's ids part from those of the text before it. An @ in the text cannot mislead."""
    places = []
    texts_before = []
    for number, example in enumerate(examples):
        if example.head is not None and example.tail is not None:
            tokens = _marked_tokens(example)
            for side, (first, _) in enumerate([example.head, example.tail]):
                places.append((side, number))
                texts_before.append(" ".join(tokens[:first]))
    positions = np.full((2, len(examples)), -1)
    for (side, number), before in zip(places, pipeline.ids(texts_before, limit), strict=True):
        length = min(len(before), len(rows[number]) - 1)
        is_same = before[:length] == rows[number][:length]
        positions[side, number] = is_same.cumprod().sum()
    return torch.from_numpy(positions).unbind()


def _part_that_is_read(text: str, pipeline: Pipeline, limit: int) -> str:
    """A tokenizer splits all of a text before it cuts it, which for a huge one takes gigabytes."""
    enough = limit + _SPARE_TOKENS
    characters = first_try = 16 * enough
    while characters < len(text):
        part = text[-characters:] if pipeline.tokenizer.truncation_side == "left" else text[:characters]
        if len(pipeline.ids([part], enough)[0]) >= enough:
            return part
        if characters == first_try:
            text = _with_runs_shortened(text, first_try)
        characters *= 4
    return text


def _with_runs_shortened(text: str, kept: int) -> str:
    """A huge word, or a huge run of spaces, keeps its two ends. A tokenizer makes the same few tokens of those."""
    return _LONG_RUN.sub(lambda run: run[0] if len(run[0]) <= 2 * kept else run[0][:kept] + run[0][-kept:], text)


def _cut_around_entities(example: Example, pipeline: Pipeline, limit: int) -> Example:
    most = 64 * limit  # tokens that are worth counting
    example = example.cut(most)
    while len(example.tokens) > 2:
        count = len(pipeline.ids([with_entities_marked(example)], most)[0])
        if count <= limit:
            break
        example = example.cut(max(2, len(example.tokens) * limit // count))
    return example


def warn_of_other_language(examples: Sequence[Example], name: str, tokenizer: Any, unknown_share: float) -> None:
    """The English MiniLM spells other scripts letter by letter, so its share of unknown tokens does not show them."""
    sample = examples[:: -(-len(examples) // 200)]
    letters = [c for example in sample for c in example.as_text()[:200] if c.isalpha()]
    is_other_script = sum(c > _LAST_LATIN_CHARACTER for c in letters) > len(letters) / 3
    is_english_minilm = "MiniLM" in name and len(tokenizer) < 31_000
    if unknown_share > 0.1 or (is_english_minilm and is_other_script):
        remedy = argument("encoder", MULTILINGUAL_ENCODER)
        warnings.warn(f"the encoder {name} knows little of this language; try {remedy}", stacklevel=2)
