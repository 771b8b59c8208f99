"""From a user's raw text to an example's tokens and entities."""

import re
import unicodedata

from fastproto.data.examples import Example, Span

ENTITY_TAG = re.compile(r"(</?e[12]>)", re.IGNORECASE)

_PUNCTUATION = "!-&(-/:-@\\[-^`{-~\u00a1\u00ab\u00bb\u00bf\u2010-\u2027\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese: a token a character
# A token is a word, an ending such as 's, or any other single character.
_TOKEN = re.compile(f"[^\\s'{_PUNCTUATION}{_UNSPACED}]+|'[a-zA-Z]{{1,2}}\\b|\\S")


def example_of(text: str, label: str = "") -> Example:
    """Splits at spaces and punctuation. `<e1>`, `<e2>` and their closing tags mark a relation's entities."""
    text = unicodedata.normalize("NFC", text).strip()
    if ENTITY_TAG.search(text):
        tagged = tagged_example(text, label)
        return Example(tagged.tokens, label, tagged.head, tagged.tail, text)
    return Example(tuple(_TOKEN.findall(text)), label, text=text)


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
