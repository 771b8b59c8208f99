"""Every part of a long text counts."""

import itertools

import pytest
import torch
from torch.nn import functional

from fastproto.classifier import windows
from fastproto.data import Vocabulary, example_of
from fastproto.models import HAPN, MLMAN, PretrainedEncoder, ProtoNet
from fastproto.models.batches import first_tensor
from fastproto.models.untrained import Untrained
from fastproto.scoring.encoding import encode_examples
from tests.models.test_pipelines import save_transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*knows little")
LIMIT = 32
FILLER = "the lamp is dim. " * 30
REQUEST = "my kettle leaks " * 9 + ". "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    return Untrained(PretrainedEncoder(save_transformer(tmp_path_factory.mktemp("encoder"))), "proto")


def examples(*texts):
    return list(map(example_of, texts))


def nearness_to(model, text):
    (wanted,) = encode_examples(model, examples(text))
    return lambda encoded: -(first_tensor(encoded) - wanted).norm(dim=1)


@pytest.mark.parametrize("separator", [" ", ". ", "\n", ",", " " * 500])
def test_windows_fit_the_encoder_and_leave_nothing_out(model, separator):
    words = [f"w{i}" for i in range(300)]
    found = windows.windows_of(separator.join(words), model.encoder, LIMIT)
    assert max(model.encoder.token_counts(found)) <= LIMIT
    if separator != ",":  # without a space, a cut may fall inside a word
        tokens = [set(example_of(window).tokens) - {"."} for window in found]
        assert set().union(*tokens) == set(words)
        assert sum(bool(a & b) for a, b in itertools.pairwise(tokens)) >= (len(found) - 1) / 2


@pytest.mark.filterwarnings("error:.*were cut")
@pytest.mark.parametrize("text", [REQUEST + FILLER, FILLER + REQUEST + FILLER, FILLER + REQUEST])
def test_a_long_query_is_its_best_window_and_keeps_its_place(model, text):
    fit = nearness_to(model, REQUEST)
    (found,) = windows.encode_queries(model, examples("dim", text, "lamp"), fit)
    every_window = encode_examples(model, examples(*windows.windows_of(text, model.encoder, LIMIT)))
    torch.testing.assert_close(found[1], every_window.vectors[fit(every_window).argmax()])
    torch.testing.assert_close(found[::2], encode_examples(model, examples("dim", "lamp")).vectors)


@pytest.mark.filterwarnings("error:.*were cut")
def test_a_long_example_is_the_mean_of_its_windows_and_is_found_again(model):
    text = FILLER + REQUEST
    (shot,) = windows.encode_shots(model, examples(text))
    (parts,) = encode_examples(model, examples(*windows.windows_of(text, model.encoder, LIMIT)))
    torch.testing.assert_close(functional.normalize(shot), functional.normalize(parts.mean(0, keepdim=True)))
    (query,) = windows.encode_queries(model, examples(text), lambda encoded: -(encoded.vectors - shot).norm(dim=1))
    torch.testing.assert_close(query, shot)


def test_short_texts_are_tokenized_once_and_encoded_as_ever(model, monkeypatch):
    short = examples("my kettle leaks", "lamp " * (LIMIT - 1))
    (expected,) = encode_examples(model, short)
    calls = []
    ids = model.encoder.pipeline.ids
    monkeypatch.setattr(model.encoder.pipeline, "ids", lambda texts, limit: calls.extend(texts) or ids(texts, limit))
    assert torch.equal(windows.encode_queries(model, short, None).vectors, expected)
    assert len(calls) == len(short)


def test_a_text_past_the_limit_is_refused_by_its_row(model):
    texts = examples("dim", "x" * (windows.MOST_CHARACTERS + 1))
    with pytest.raises(ValueError, match="row 2 has 1,000,001 characters"):
        windows.encode_shots(model, texts)
    with pytest.raises(ValueError, match="row 9 has"):
        windows.encode_queries(model, texts, None, rows=[7, 9])


def test_a_huge_word_is_not_tokenized_whole(model, monkeypatch):
    lengths = []
    ids = model.encoder.pipeline.ids
    monkeypatch.setattr(model.encoder.pipeline, "ids", lambda x, limit: lengths.extend(map(len, x)) or ids(x, limit))
    huge, small = encode_examples(model, examples("x" * 900_000 + " my kettle", "xx my kettle")).vectors
    assert torch.equal(huge, small)
    assert sum(lengths) < 20_000


@pytest.mark.parametrize("kind", [ProtoNet, HAPN, MLMAN])
def test_the_cnn_reads_a_long_query_in_windows_too(kind):
    text = FILLER + REQUEST
    cnn = kind(Vocabulary.from_examples(examples(text)), max_length=LIMIT, position_dim=0)
    last = windows.windows_of(text, cnn.encoder, LIMIT)[-1]

    def start_of(encoded):
        return first_tensor(encoded).flatten(1)[:, :500]  # MLMAN's rows are as long as their batch's longest

    wanted = start_of(encode_examples(cnn, examples(last)))
    found = windows.encode_queries(cnn, examples(text), lambda x: -(start_of(x) - wanted).norm(dim=1))
    assert "kettle" in last
    torch.testing.assert_close(start_of(found), wanted)


def test_a_long_relation_is_cut_around_its_entities(model):
    relation = examples(FILLER + "<e1>my</e1> kettle <e2>leaks</e2>")
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        found = windows.encode_queries(model, relation, None)
        assert torch.equal(found.vectors, encode_examples(model, relation).vectors)
