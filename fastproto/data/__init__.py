"""Examples, file formats, vocabulary and word vectors. Nothing here depends on the ops or the models."""

from fastproto.data.classes import select_classes
from fastproto.data.descriptions import read_descriptions
from fastproto.data.examples import Embedded, Example, ImageFile
from fastproto.data.formats.fewrel import write_fewrel
from fastproto.data.reading import read_examples
from fastproto.data.sample import synthetic_sample
from fastproto.data.source import DataError
from fastproto.data.tokenizer import example_of
from fastproto.data.vocabulary import Sentences, Vocabulary
from fastproto.data.word_vectors import WordVectors, read_vectors

__all__ = [
    "DataError",
    "Embedded",
    "Example",
    "ImageFile",
    "Sentences",
    "Vocabulary",
    "WordVectors",
    "example_of",
    "read_descriptions",
    "read_examples",
    "read_vectors",
    "select_classes",
    "synthetic_sample",
    "write_fewrel",
]
