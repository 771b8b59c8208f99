"""From a user's raw text to an example's tokens and entities."""

import re
import unicodedata

from fastproto.data.examples import Example
from fastproto.data.semeval import TAG, tagged_example

_MARKS = "!-&(-/:-@\\[-^`{-~\u00a1\u00ab\u00bb\u00bf\u2010-\u2027\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese: a token a character
_TOKEN = re.compile(f"[^\\s'{_MARKS}{_UNSPACED}]+|'[a-zA-Z]{{1,2}}\\b|\\S")


def example_of(text: str, label: str = "") -> Example:
    """Splits at spaces and punctuation. `<e1>`, `<e2>` and their closing tags mark a relation's entities."""
    text = unicodedata.normalize("NFC", text).strip()
    if TAG.search(text):
        tagged = tagged_example(text, label)
        return Example(tagged.tokens, label, tagged.head, tagged.tail, text)
    return Example(tuple(_TOKEN.findall(text)), label, text=text)
