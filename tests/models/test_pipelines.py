"""A pretrained encoder gives the vectors of `SentenceTransformer.encode`, whatever the model is made of."""

import errno
import logging
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier
from fastproto.data import example_of
from fastproto.episodes import predict, train
from fastproto.models import PretrainedEncoder
from fastproto.models.encoders.cache import VectorCache
from fastproto.settings.cache import cache_folder
from tests.episodes.test_resume import QUICK

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
WORDS = ["[UNK]", "[PAD]", "my", "kettle", "leaks", "the", "lamp", "is", "dim", "query", ":"]
TEXTS = ["my kettle leaks", "the lamp is dim the lamp", "dim"]
PROMPT = {"prompts": {"q": "query : "}, "default_prompt_name": "q"}


def word_tokenizer():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def save_transformer(folder, kind="Bert", **tokenizer_options):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(WORDS), pad_token_id=1, max_position_embeddings=32, **sizes
    )
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", **tokenizer_options}
    transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(), **tokens).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save_transformer(tmp_path_factory.mktemp("base"))


def encode(encoder, texts):
    return encoder(encoder.tokenize([example_of(text) for text in texts]))


KINDS = {
    "prompt": lambda base: ([modules.Transformer(base), modules.Pooling(16)], PROMPT),
    "prompt left out": lambda base: ([modules.Transformer(base), modules.Pooling(16, include_prompt=False)], PROMPT),
    "shortened": lambda base: (
        [modules.Transformer(base), modules.Pooling(16), modules.Normalize()],
        {"truncate_dim": 5},
    ),
    "dense": lambda base: ([modules.Transformer(base), modules.Pooling(16, "lasttoken"), modules.Dense(16, 7)], {}),
    "static": lambda base: ([modules.StaticEmbedding(word_tokenizer(), embedding_dim=6)], PROMPT),
    "bag of words": lambda base: ([modules.BoW(WORDS)], {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_vectors_are_the_librarys(base, tmp_path, kind):
    parts, options = KINDS[kind](base)
    folder = str(tmp_path / "model")
    library.SentenceTransformer(modules=parts, **options).save(folder)
    expected = library.SentenceTransformer(folder, device="cpu").encode(TEXTS, convert_to_tensor=True)
    encoder = PretrainedEncoder(folder)
    assert (encoder.reads_tokens, encoder.dim) == (kind not in ("static", "bag of words"), expected.shape[1])
    for _ in ("computed", "cached"):
        torch.testing.assert_close(encode(encoder, TEXTS), expected)
    if encoder.reads_tokens:
        torch.testing.assert_close(encode(PretrainedEncoder(folder, finetune=True).eval(), TEXTS), expected)
    else:
        with pytest.raises(ValueError, match="finetune and max_length do not apply"):
            PretrainedEncoder(folder, finetune=True)
    FewShotClassifier("proto", encoder=folder).fit(TEXTS, [0, 1, 2]).save(tmp_path / "saved")
    assert FewShotClassifier.load(tmp_path / "saved").predict(TEXTS).tolist() == [0, 1, 2]


def test_an_older_file_encodes_queries_as_it_encoded_its_examples(base, tmp_path):
    parts = [modules.Transformer(base), modules.Pooling(16, include_prompt=False)]
    library.SentenceTransformer(modules=parts, truncate_dim=5, **PROMPT).save(str(tmp_path))
    older = PretrainedEncoder(tmp_path, whole_pipeline=False)
    expected = library.SentenceTransformer(base).encode(TEXTS, prompt="query : ", convert_to_tensor=True)
    encode(PretrainedEncoder(tmp_path), TEXTS)  # which must not leave its vectors in the cache for the other
    torch.testing.assert_close(encode(older, TEXTS), expected.cpu())


@pytest.mark.parametrize(("kind", "limit"), [("Bert", 32), ("Roberta", 30)])
def test_a_tokenizer_without_a_limit_gets_the_models(tmp_path, kind, limit):
    encoder = PretrainedEncoder(save_transformer(tmp_path, kind, pad_token=None))
    with pytest.warns(UserWarning, match=f"1 of 2 texts were cut to the {limit} tokens"):
        long, exact = encode(encoder, ["lamp " * 100, "lamp " * limit])
    assert torch.equal(long, exact)


def test_predict_says_once_how_many_relations_were_cut(base):
    support = [example_of(text, text) for text in TEXTS]
    relation = "<e1>my</e1> <e2>kettle</e2>" + " lamp" * 40
    with pytest.warns(UserWarning, match="were cut") as caught:
        list(predict([relation, "dim"] * 3, support, encoder=base, model="proto", queries_at_once=2))
    assert [str(x.message)[:23] for x in caught if "cut" in str(x.message)] == ["3 of 9 texts were cut t"]


@pytest.mark.filterwarnings("ignore:.*were cut")
@pytest.mark.parametrize("side", ["right", "left"])
def test_only_the_part_of_a_huge_text_that_is_read_is_tokenized(tmp_path, monkeypatch, side):
    folder = save_transformer(tmp_path, truncation_side=side)
    text = "my kettle " * 50_000 + "the lamp " * 50_000
    encoder = PretrainedEncoder(folder)
    lengths = []
    preprocess = encoder.pipeline.network.preprocess

    def measured(texts, **options):
        lengths.extend(map(len, texts))
        return preprocess(texts, **options)

    monkeypatch.setattr(encoder.pipeline.network, "preprocess", measured)
    expected = library.SentenceTransformer(folder, device="cpu").encode([text], convert_to_tensor=True)
    torch.testing.assert_close(encode(encoder, [text]), expected)
    assert max(lengths) < 5000


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_several_threads_get_the_answers_of_one(base):
    classifier = FewShotClassifier("proto", encoder=base).fit(TEXTS, [0, 1, 2])
    queries = [[text * length] for text in ("my kettle ", "the lamp ") for length in (1, 200)] * 50
    expected = list(map(classifier.predict_proba, queries))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_allclose(list(pool.map(classifier.predict_proba, queries)), expected, atol=1e-5)
    finally:
        sys.setswitchinterval(interval)


def test_the_callers_logging_stays_as_it_was(base, caplog):
    import transformers

    with caplog.at_level(logging.INFO, "transformers"), caplog.at_level(logging.DEBUG, "sentence_transformers"):
        PretrainedEncoder(base)
        assert [logging.getLogger(x).level for x in ("transformers", "sentence_transformers")] == [20, 10]
    assert transformers.utils.logging.is_progress_bar_enabled()


@pytest.mark.parametrize("is_asked", [False, True])
def test_queries_are_cached_only_if_asked(base, is_asked):
    classifier = FewShotClassifier("proto", encoder=base, cache_queries=is_asked).fit(TEXTS, [0, 1, 2])
    classifier.predict(["my lamp"])
    list(predict(["the kettle"], [example_of(x, x) for x in TEXTS], encoder=base, cache_queries=is_asked))
    with closing(sqlite3.connect(next(cache_folder().iterdir()))) as database:
        assert database.execute("SELECT COUNT(*) FROM vectors").fetchone() == (5 if is_asked else 3,)


def test_the_cache_keeps_to_its_limit_and_drops_the_oldest(monkeypatch):
    monkeypatch.setenv("FASTPROTO_CACHE_GB", "0.0005")
    VectorCache("another").put({b"key": np.zeros(50_000)})
    cache = VectorCache("this")
    for number in range(40):
        cache.put({bytes([number, i]): np.zeros(1000) for i in range(10)})
        assert sum(path.stat().st_size for path in cache_folder().iterdir()) <= 500_000
    assert list(cache.get([bytes([0, 0]), bytes([39, 9])])) == [bytes([39, 9])]


def test_a_full_disk_is_named_by_the_cache_and_the_vectors_are_still_right(base, monkeypatch):
    encoder = PretrainedEncoder(base)
    connect = sqlite3.connect

    def without_room(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    monkeypatch.setattr(sqlite3, "connect", without_room)
    with pytest.warns(UserWarning, match=f"{encoder.cache.path.name} cannot be used .*disk is full"):
        vectors = encode(encoder, TEXTS)
    torch.testing.assert_close(vectors, encode(PretrainedEncoder(base, finetune=True).eval(), TEXTS))


def test_a_full_disk_is_named_when_a_model_is_fetched(base, monkeypatch):
    def without_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(library.SentenceTransformer, "__init__", without_room)
    with pytest.raises(ValueError, match=r"No space left on device: .*base"):
        PretrainedEncoder(base)


def test_neither_a_checkpoint_on_a_frozen_encoder_nor_the_cache_holds_a_text(base, tmp_path):
    examples = [example_of(f"my kettle {word} lamp", label) for label in "abc" for word in WORDS[2:6]]
    descriptions = dict.fromkeys("abc", "the kettle is dim")
    train(**QUICK | {"examples": examples, "encoder": base, "settings": None}, descriptions=descriptions, out=tmp_path)
    files = [*tmp_path.iterdir(), *cache_folder().iterdir()]
    assert len(files) > 3
    assert [file.name for file in files if b"kettle" in file.read_bytes()] == []
