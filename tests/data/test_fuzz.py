"""A damaged file is read, or refused with a message that names it. Nothing else may happen."""

import gzip
import io
import json
import random
import shutil
import warnings

import numpy as np
import pytest
import safetensors.numpy

from fastproto import FewShotClassifier
from fastproto.data import DataError, read_examples, read_vectors
from fastproto.data.formats.options import ReadOptions
from fastproto.data.reading import labels_of_file, stream_queries
from fastproto.episodes import Checkpoint
from tests.support.paths import STORED

ROW = {"tokens": ["a", "b", "c"], "h": ["a", "", [[0]]], "t": ["c", "", [[2]]]}
PIECES = [*b'\0\xff\n\r\t "{}[],:;|-019e<>\\', b"1e999", b"9" * 30, b"9" * 5000, b"null", b"NaN", b"true", b"[]", b"{}"]
PIECES += [b"<e1>", b"\\ud800", b"sep=", b"\xef\xbb\xbf", "²".encode(), b"[" * 3000, b'"tokens"', b'"h"', b"split"]


def npz(save):
    file = io.BytesIO()
    save(file, embeddings=np.eye(2), labels=np.array(["a", "b"]))
    return file.getvalue()


TABLES = [
    b'text,label,split\n"a, ""b""\nc",x,train\nd <e1>e</e1> <e2>f</e2>,y,train\n',
    "sep=\t\ntext\tlabel\né\tx\nb\ty\n".encode("utf-16"),
    b'{"text": "a", "label": 1.10}\n{"text": "b", "label": true}\n',
    b'{"train": [["a", "x"], ["b", "y"]]}',
    b'{"text": {"0": "a", "1": "b"}, "label": {"0": "x", "1": "y"}}',
    b'{"x": ["a", "b"], "y": ["c"]}',
    json.dumps({"x": [ROW], "y": [ROW]}).encode(),
    b'1\t"<e1>a</e1> b <e2>c</e2>"\nx\nComment:\n\n2\t"<e2>a</e2> <e1>c</e1>"\ny\n',
    npz(np.savez),
    npz(np.savez_compressed),
    safetensors.numpy.save({"embeddings": np.eye(2)}, {"labels": '["a", "b"]'}),
    b'[{"token": ["a", "b"], "subj_start": 0, "subj_end": 0, "obj_start": 1, "obj_end": 1, "relation": "x"}]',
    b'{"text": "ab cd", "h": {"pos": [0, 2]}, "t": {"pos": [3, 5]}, "relation": "x"}\n' * 2,
    b'{"embedding": [0.5, 1], "label": "x"}\n{"embedding": [2.5, 1], "label": "y"}\n',
    b'{"columns": ["text", "label"], "index": [0, 1], "data": [["a", "x"], ["b", "y"]]}',
    b"__label__x a b\n__label__y c\n",
    b"nlu:\n- intent: x\n  examples: |\n    - a [b](c)\n- intent: y\n  examples:\n  - text: d\n",
    gzip.compress(b"text,label\na,x\n", mtime=0),
]
VECTORS = [
    b"a 1 2\nb c 3 4.5\n",
    b"2 2\na 1 2\nb 3 4\n",
    b"2 2\na \0\0\x80?\0\0\0@\nb \0\0\x80?\0\0\0@\n",
    b'[{"word": "a", "vec": [1, 2.5]}, {"word": "b", "vec": [3, 4]}]',
]


def damaged(content, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, piece = rng.randrange(len(content) + 1), rng.choice(PIECES)
        piece = bytes([piece]) if isinstance(piece, int) else piece
        start = rng.randrange(len(content) + 1)
        piece = rng.choice([piece, piece, b"", content[start : start + 9], bytes([rng.randrange(256)])])
        content = content[:at] + piece + content[at + rng.choice([0, 0, len(piece), len(piece), 3, 10, 10**6]) :]
    return content


def attempt(read, path, refusal=DataError):
    """Whether it was read."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            read(path)
    except refusal as error:
        assert str(path) in str(error)
        return False
    return True


def queries(path):
    return list(stream_queries(path, ReadOptions()))


def fuzz(path, content, readers, rounds, seed=0, refusal=DataError, opened=None):
    rng = random.Random(seed)
    path.write_bytes(content)
    assert attempt(readers[0], opened or path, refusal)
    for _ in range(rounds):
        path.write_bytes(damaged(content, rng))
        for read in readers:
            attempt(read, opened or path, refusal)


@pytest.mark.parametrize("number", range(len(TABLES)))
def test_data_files(tmp_path, number):
    fuzz(tmp_path / "file", TABLES[number], [read_examples, queries, labels_of_file], 300)


@pytest.mark.parametrize("method", ["to_parquet", "to_excel"])
def test_binary_tables(tmp_path, method):
    file = io.BytesIO()
    getattr(pytest.importorskip("pandas").DataFrame({"text": ["a", "b"], "label": ["x", "y"]}), method)(file)
    fuzz(tmp_path / "file", file.getvalue(), [read_examples], 200)


@pytest.mark.parametrize("number", range(len(VECTORS)))
def test_word_vectors(tmp_path, number):
    fuzz(tmp_path / "file", VECTORS[number], [read_vectors], 500)


def test_a_checkpoints_manifest(tmp_path):
    path = shutil.copytree(STORED / "checkpoints/1/hatt", tmp_path / "copy") / "checkpoint.json"
    fuzz(path, path.read_bytes(), [Checkpoint.load], 300, refusal=ValueError, opened=path.parent)


@pytest.mark.parametrize("version", [1, 3])
def test_a_saved_classifier(tmp_path, version):
    content = (STORED / f"classifiers/{version}.safetensors").read_bytes()
    fuzz(tmp_path / "file", content, [FewShotClassifier.load], 300, refusal=ValueError)
