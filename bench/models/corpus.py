"""The sentences that the models are timed on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from fastproto.benchmarks.workload import sentence_mask
from fastproto.data import Sentences, Vocabulary, read_examples
from fastproto.data.vocabulary import normal_form

WORDS = 400_000
TOKENS = 40


class Corpus(NamedTuple):
    name: str
    sentences: Sentences  # padded to 40 tokens
    labels: list[str]


def from_files(paths: Sequence[Path]) -> Corpus:
    """Real sentences. Each of their words gets a random row of the full-sized word table."""
    examples = read_examples(*paths)
    if examples[0].head is None:
        raise ValueError(f"{paths[0]} must hold sentences with a head and a tail entity")
    vocabulary = Vocabulary(sorted({normal_form(token) for example in examples for token in example.tokens}))
    sentences = vocabulary.encode(examples, TOKENS)
    rows = torch.randperm(WORDS)[sentences.words % WORDS] * sentences.mask
    words, mask = (pad(x, (0, TOKENS - x.shape[1])) for x in (rows, sentences.mask))
    name = " + ".join(path.name for path in paths)
    return Corpus(name, sentences._replace(words=words, mask=mask), [example.label for example in examples])


def synthetic(classes: int, size: int) -> Corpus:
    """Random sentences, `size` for each class, whose words follow Zipf's law."""
    mask = sentence_mask(classes * size, T=TOKENS)
    words = (WORDS ** torch.rand(mask.shape, dtype=torch.float64)).long() * mask
    head, tail = (torch.rand(2, len(mask)) * mask.sum(1)).long()
    labels = [str(i // size) for i in range(len(mask))]
    return Corpus(f"{classes} × {size} random sentences", Sentences(words, mask, head, tail), labels)
