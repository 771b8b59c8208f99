"""From a user's raw text to an example's tokens and entities."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from fastproto.data.examples import Example, Span

ENTITY_TAG = re.compile(r"(</?e[12]>)", re.IGNORECASE)

_PUNCTUATION = "!-&(-/:-@\\[-^`{-~\u00a1\u00ab\u00bb\u00bf\u2010-\u2027\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese: a token a character
# A token is a word, an ending such as 's, or any other single character.
_TOKEN = re.compile(f"[^\\s'{_PUNCTUATION}{_UNSPACED}]+|'[a-zA-Z]{{1,2}}\\b|\\S")
_LONG_TEXT = 100_000  # characters


class _TokensOnDemand(Sequence[str]):
    """The tokens of a long text. Encoders read only its start, and all its tokens would take ten times its memory."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __iter__(self) -> Iterator[str]:
        return (match[0] for match in _TOKEN.finditer(self.text))

    def __getitem__(self, index: Any) -> Any:
        is_start = isinstance(index, slice) and index.start is index.step is None and (index.stop or 0) > 0
        return tuple(itertools.islice(self, index.stop)) if is_start else tuple(iter(self))[index]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self[:1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | _TokensOnDemand) and self[:] == other[:]

    def __hash__(self) -> int:
        return hash(self[:])


def example_of(text: str, label: str = "") -> Example:
    """Splits at spaces and punctuation. Chinese and Japanese get a token for each character.

    `<e1>`, `<e2>` and their closing tags mark a relation's entities. Such a text is split only at spaces and tags.
    """
    clean = unicodedata.normalize("NFC", text).strip()
    if ENTITY_TAG.search(clean):
        tagged = tagged_example(clean, label)
        return Example(tagged.tokens, label, tagged.head, tagged.tail, clean, text)
    tokens = _TokensOnDemand(clean) if len(clean) > _LONG_TEXT else tuple(_TOKEN.findall(clean))
    return Example(tokens, label, None, None, clean, text)


def example_of_tokens(tokens: Any, label: str = "", head: Span | None = None, tail: Span | None = None) -> Example:
    """FewRel has a few tokens of white space alone. They are dropped, so that every format gives the same sentence."""
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise ValueError("the tokens must be a list of strings")
    example = Example(tuple(map(str.strip, tokens)), label, head, tail)
    words = [i for i, token in enumerate(example.tokens) if token]
    return example if len(words) == len(tokens) else example.keeping(words)


def tagged_example(sentence: str, label: str) -> Example:
    """Splits at white space and at the entities' tags alone."""
    tokens: list[str] = []
    position_of_tag: dict[str, int] = {}
    for i, part in enumerate(ENTITY_TAG.split(sentence)):
        if i % 2 == 0:  # text and tags alternate
            tokens += part.split()
        elif part.lower() in position_of_tag:
            raise ValueError(f"{part} occurs twice")
        else:
            position_of_tag[part.lower()] = len(tokens)
    return Example(tuple(tokens), label, _span(position_of_tag, "e1"), _span(position_of_tag, "e2"))


def _span(position_of_tag: dict[str, int], name: str) -> Span | None:
    start = position_of_tag.get(f"<{name}>")
    end = position_of_tag.get(f"</{name}>")
    if start is None and end is None:
        return None
    if start is None or end is None:
        raise ValueError(f"<{name}> is missing" if start is None else f"</{name}> is missing")
    return start, end
