"""Chooses the default encoder, by how finely each one's tokenizer splits the words of the examples."""

import logging
import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from fastproto.arguments import argument
from fastproto.data.examples import Example
from fastproto.models.encoders import hub

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_MOST_TEXTS = 300
_MOST_CHARACTERS = 400  # of each
_ENGLISH_WORDS = frozenset(["the", "and", "with", "you", "that", "this", "have", "what", "how", "from", "where", "it"])
_LEAST_SHARE = 0.2  # of the texts
_LEAST_SPLITS = 8  # fewer are a rare word or two


def default_encoder_for(examples: Sequence[Example]) -> str:
    """Jargon is split finely too. Unlike another language, it is split no better by the multilingual tokenizer."""
    sample = examples[:: math.ceil(len(examples) / _MOST_TEXTS)]
    texts = [words for example in sample if (words := _words_of(example))]
    english = hub.tokenizer_of(DEFAULT_ENCODER)
    unknown = [words for words in texts if _is_split_finely(words, english)]
    if not unknown or len(unknown) < _LEAST_SHARE * len(texts) or not _multilingual_is_better(unknown, english):
        return DEFAULT_ENCODER
    logging.getLogger("fastproto").info(f"the texts are not all English, so the encoder is {MULTILINGUAL_ENCODER}")
    return MULTILINGUAL_ENCODER


def _words_of(example: Example) -> list[str]:
    start = example.as_text()[:_MOST_CHARACTERS].lower()
    return "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in start).split()


def _piece_count(words: list[str], tokenizer: Any) -> int:
    """An unknown word counts a piece for each letter."""
    found = tokenizer.encode(" ".join(words), add_special_tokens=False)
    spans = zip(found.tokens, found.offsets, strict=True)
    return sum(stop - start if token == "[UNK]" else 1 for token, (start, stop) in spans)


def _is_split_finely(words: list[str], english: Any) -> bool:
    if not _ENGLISH_WORDS.isdisjoint(words):
        return False
    pieces = _piece_count(words, english)
    return pieces >= 1.3 * len(words) and sum(map(len, words)) < 3.5 * pieces


def _multilingual_is_better(texts: list[list[str]], english: Any) -> bool:
    letters = [c for words in texts for word in words for c in word if c.isalpha()]
    if sum(not unicodedata.name(c, "").startswith("LATIN") for c in letters) > len(letters) / 4:
        return True
    pieces = sum(_piece_count(words, english) for words in texts)
    if pieces - sum(map(len, texts)) < _LEAST_SPLITS:
        return False
    try:
        multilingual = hub.tokenizer_of(MULTILINGUAL_ENCODER)
    except ValueError as error:
        raise ValueError(
            f"the texts may not be English, and {error}; if they are, pass {argument('encoder', DEFAULT_ENCODER)}"
        ) from None
    return sum(_piece_count(words, multilingual) for words in texts) < 0.8 * pieces
