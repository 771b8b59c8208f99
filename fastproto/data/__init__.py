"""File formats, vocabulary and word vectors. Nothing here imports the rest of fastproto."""

from fastproto.data.classes import select_classes
from fastproto.data.embeddings import Embedded
from fastproto.data.examples import Example
from fastproto.data.fewrel import write_fewrel
from fastproto.data.reading import read_examples
from fastproto.data.sample import synthetic_sample
from fastproto.data.text import DataError
from fastproto.data.vectors import WordVectors, read_vectors
from fastproto.data.vocabulary import Sentences, Vocabulary
from fastproto.data.words import example_of

__all__ = [
    "DataError",
    "Embedded",
    "Example",
    "Sentences",
    "Vocabulary",
    "WordVectors",
    "example_of",
    "read_examples",
    "read_vectors",
    "select_classes",
    "synthetic_sample",
    "write_fewrel",
]
