"""File formats, vocabulary and word vectors. Nothing here imports the rest of fastproto."""

from fastproto.data.examples import Example
from fastproto.data.fewrel import write_fewrel
from fastproto.data.reading import read_examples, select_classes
from fastproto.data.sample import synthetic_sample
from fastproto.data.text import DataError
from fastproto.data.vectors import WordVectors, read_vectors
from fastproto.data.vocabulary import Sentences, Vocabulary

__all__ = [
    "DataError",
    "Example",
    "Sentences",
    "Vocabulary",
    "WordVectors",
    "read_examples",
    "read_vectors",
    "select_classes",
    "synthetic_sample",
    "write_fewrel",
]
