"""Pretrained encoders, on a tiny random BERT; and the default one, where it can be downloaded."""

import json
import shutil

import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data import Example, Sentences, example_of, synthetic_sample, write_fewrel
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.models import MODELS, PretrainedEncoder
from fastproto.models.encoders import hub
from tests.episodes.test_resume import QUICK, assert_same, crash, stopped

library = pytest.importorskip("sentence_transformers")
SEEN, UNSEEN = synthetic_sample(per_class=6)
TEXTS = ["the", "the the baker of the", "baker", "the"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "@", "#", "the", "baker", "of"]
    words += sorted({token.lower() for example in SEEN + UNSEEN for token in example.tokens} - set(words))
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(words), max_position_embeddings=64, **sizes)
    ).save_pretrained(folder)
    return folder


def encode(encoder, texts):
    return encoder(encoder.tokenize([example_of(text) for text in texts]))


@pytest.mark.parametrize(("pooling", "normalise"), [("cls_token", True), ("max_tokens", False), (None, False)])
def test_the_models_own_pooling_and_normalisation(folder, tmp_path, pooling, normalise):
    own = shutil.copytree(folder, tmp_path / "own")
    if pooling:
        kinds = ["Transformer", "Pooling", *["Normalize"] * normalise]
        modules = [
            {"idx": i, "name": str(i), "path": kind * bool(i), "type": f"sentence_transformers.models.{kind}"}
            for i, kind in enumerate(kinds)
        ]
        (own / "modules.json").write_text(json.dumps(modules))
        (own / "Pooling").mkdir()
        settings = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
        (own / "Pooling/config.json").write_text(json.dumps(settings))
    expected = library.SentenceTransformer(str(own), device="cpu").encode(TEXTS, convert_to_tensor=True)
    for finetune in (False, True):
        torch.testing.assert_close(encode(PretrainedEncoder(own, finetune).eval(), TEXTS), expected)
    assert bool(((expected.norm(dim=1) - 1).abs() < 1e-5).all()) == normalise


def test_a_second_run_encodes_nothing(folder, tmp_path):
    first, second = PretrainedEncoder(folder), PretrainedEncoder(shutil.copytree(folder, tmp_path / "moved"))
    expected = encode(first, TEXTS)
    assert torch.equal(encode(second, TEXTS[::-1]), expected.flip(0))
    assert (first.encoded, second.encoded) == (3, 0)
    first.cache.path.write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match="cannot be used"):
        torch.testing.assert_close(encode(first, TEXTS), expected)


def test_a_damaged_cache_stops_a_command(folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,label\nthe,a\nbaker,b\n")
    command = ["predict", f"{tmp_path}/a.csv", f"--support={tmp_path}/a.csv", f"--encoder={folder}", "--quiet"]
    assert main(command) == 0
    PretrainedEncoder(folder).cache.path.write_bytes(b"not a database" * 100)
    assert main(command) == 1
    assert "error: the vector cache" in capsys.readouterr().err


def test_fine_tuning_resumes_to_the_bit(folder, tmp_path, monkeypatch):
    options = {"encoder": folder, "finetune": True, "settings": None, "examples": SEEN}
    with pytest.raises(SystemError):
        stopped(monkeypatch, 6, crash, **options, out=tmp_path)
    train(**QUICK | options, out=tmp_path, resume=True)
    assert_same(tmp_path, train(**QUICK | options))


def test_entities_are_marked_and_survive_the_cut(folder):
    encoder = PretrainedEncoder(folder, max_length=12)
    example = Example(("the",) * 50 + ("baker", "of", "the", "baker") + ("the",) * 50, "a", (53, 54), (50, 51))
    ids = encoder.tokenize([example]).words[0]
    assert len(ids) <= 12
    assert "# baker # of the @ baker @" in encoder.tokenizer.decode(ids)


@pytest.mark.filterwarnings("ignore:.*nothing to train")
@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_under_every_model(folder, tmp_path, name, finetune):
    options = {"steps": 2, "batch": 1, "way": 3, "shot": 2, "queries": 1, "encoder": folder, "finetune": finetune}
    trained = train(SEEN, name, out=tmp_path / "out", **options)
    loaded = Checkpoint.load(tmp_path / "out")
    torch.testing.assert_close(loaded.model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)
    untuned = PretrainedEncoder(folder, pooling="entities" if finetune else "own")
    change = (encode(loaded.model.encoder, TEXTS) - encode(untuned, TEXTS)).abs().max()
    assert change > 1e-5 if finetune else change == 0
    first, second = (evaluate(UNSEEN, x, episodes=3, shot=2, queries=2) for x in (trained, loaded))
    assert (first.accuracy, first.model, first.encoder) == (second.accuracy, name, str(folder))


def test_a_changed_encoder_is_refused_and_a_moved_one_is_found(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    FewShotClassifier(encoder=str(own)).fit(TEXTS[:3], ["a", "b", "c"]).save(tmp_path / "saved")
    (own / "vocab.txt").write_text((own / "vocab.txt").read_text() + "\nmore")
    with pytest.raises(ValueError, match="differs from the one"):
        FewShotClassifier.load(tmp_path / "saved")
    assert FewShotClassifier.load(tmp_path / "saved", encoder=str(folder)).predict(TEXTS).tolist() == list("abca")


def test_pickled_weights_and_foreign_code_are_refused(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    (own / "model.safetensors").rename(own / "pytorch_model.bin")
    with pytest.raises(ValueError, match="a pickle, which is never opened"):
        PretrainedEncoder(own)
    (own / "modules.json").write_text('[{"path": "", "type": "custom.Module"}]')
    with pytest.raises(ValueError, match="code of its own"):
        PretrainedEncoder(own)


def test_the_default_encoder():
    try:
        hub.locate("all-MiniLM-L6-v2")
    except ValueError as error:
        pytest.skip(str(error))
    texts = ["I lost my card", "my card was stolen", "what is the weather today", "will it rain tomorrow"]
    fitted = FewShotClassifier().fit(np.array(texts), ["card", "card", "weather", "weather"])
    assert fitted.predict(["is it sunny outside", "I can't find my Visa"]).tolist() == ["weather", "card"]
    with pytest.warns(UserWarning, match="multilingual"):
        fitted.predict(["카드를 잃어버렸어요"])


@pytest.mark.parametrize("finetune", [False, True])
def test_bfloat16_runs_under_autocast_and_has_a_cache_of_its_own(folder, finetune):
    encoder, dtypes = PretrainedEncoder(folder, finetune).eval(), set()
    layer = next(module for module in encoder.pipeline.network.modules() if isinstance(module, torch.nn.Linear))
    layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    encoder.precision = "bfloat16"
    rough = encode(encoder, TEXTS)
    assert (dtypes, rough.dtype) == ({torch.bfloat16}, torch.float32)
    encoder.precision = "float32"
    exact = encode(encoder, TEXTS)
    assert 0 < (rough - exact).abs().max() < 0.05


def test_the_commands_take_a_precision(folder, tmp_path, monkeypatch, capsys):
    write_fewrel(data := tmp_path / "data.json", SEEN)
    used, run = [], PretrainedEncoder._by_length
    monkeypatch.setattr(
        PretrainedEncoder, "_by_length", lambda self, *rest: used.append(self.precision) or run(self, *rest)
    )
    episodes = [str(data), "--way=2", "--shot=1", "--queries=1", "--precision=bfloat16", "--quiet"]
    for command in (
        ["train", *episodes, "--steps=1", "--finetune", f"--out={tmp_path / 'out'}"],
        ["evaluate", *episodes, "--episodes=2"],
        ["predict", str(data), f"--support={data}", "--precision=bfloat16"],
    ):
        used.clear()
        assert main([*command, f"--encoder={folder}"]) == 0
        assert set(used) == {"bfloat16"}
    assert main(["train", *episodes, f"--out={tmp_path / 'cnn'}"]) == 1
    assert "precision must be float32 unless the encoder is a pretrained one" in capsys.readouterr().err
    with pytest.raises(ValueError, match="precision must be one of float32, bfloat16"):
        FewShotClassifier(encoder=folder, precision="half").fit(TEXTS, [0, 0, 1, 1])


@pytest.mark.parametrize(("gigabytes", "batches"), [(0, 4), (80, 1)])
def test_batches_follow_the_memory_and_the_cache_is_written_once(folder, monkeypatch, gigabytes, batches):
    encoder, calls = PretrainedEncoder(folder), []
    monkeypatch.setattr("fastproto.devices.gpu_memory", lambda device: gigabytes * 10**9)
    monkeypatch.setattr(encoder.cache, "put", lambda values: calls.append(len(values)))
    encoder.pipeline.network.register_forward_hook(lambda *_: calls.append("batch"))
    encoder(Sentences(torch.randint(5, 30, (256, 32)), torch.ones(256, 32, dtype=torch.bool)))
    assert calls == ["batch"] * batches + [256]


def test_a_pretrained_encoder_is_tuned_at_its_own_rate(folder):
    """AdamW's first step moves a weight by the rate, whatever its gradient."""
    options = {"steps": 1, "way": 3, "shot": 2, "queries": 1, "encoder": folder, "finetune": True}
    tuned = train(SEEN, "hatt", **options, encoder_learning_rate=3e-4).model.encoder
    pairs = zip(tuned.parameters(), PretrainedEncoder(folder, finetune=True).parameters(), strict=True)
    assert max((after - before).abs().max().item() for after, before in pairs) == pytest.approx(3e-4, rel=0.02)
