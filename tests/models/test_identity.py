"""An encoder is whole, and is known by what was loaded. The hub is a server of the test's own."""

import hashlib
import http.server
import json
import logging
import shutil
import threading

import pytest
import safetensors.torch
import torch

from fastproto import FewShotClassifier
from fastproto.data import example_of
from fastproto.episodes import Checkpoint, train
from fastproto.models import PretrainedEncoder, ProtoNet
from fastproto.models.encoders import identity
from tests.episodes.test_resume import QUICK, assert_same, crash, stopped
from tests.models.test_pipelines import TEXTS, WORDS, encode, library, modules, save_transformer

NAME = "someone/model"
FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def folder(tmp_path):
    save_transformer(tmp_path / "encoder")
    return tmp_path / "encoder"


def edit_weights(folder, edit):
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(edit(weights), folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def without(part):
    return lambda weights: {name: x for name, x in weights.items() if part not in name}


def doubled(weights):
    return {name: 2 * x for name, x in weights.items()}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        commit = next((x for x in self.server.commits if x in path), list(self.server.commits)[-1])
        root = self.server.commits[commit]
        names = {x.relative_to(root).as_posix(): x for x in root.rglob("*") if x.is_file()}
        files = [{"type": "file", "path": x, "rfilename": x, "size": 1, "oid": commit} for x in names]
        if "/resolve/" in path:
            file = names.get(path.split("/", 5)[-1])
            body = file and file.read_bytes()
        elif "additional_chat" in path:
            body = None
        else:
            body = json.dumps(files if "/tree/" in path else {"id": NAME, "sha": commit, "siblings": files}).encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """`commits` maps each commit to a folder, and the last is the main branch."""
    from huggingface_hub import HfApi, constants, file_download, hf_hub_url

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {FIRST: folder}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # older clients copy it
    assert hf_hub_url(NAME, "config.json").startswith(address)
    # The libraries keep clients of their own, which were made before this test or will outlive it.
    real = constants.ENDPOINT
    endpoint = property(lambda _: address, lambda client, _: vars(client).update(endpoint=real))
    monkeypatch.setattr(HfApi, "endpoint", endpoint, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("SENTENCE_TRANSFORMERS_HOME", raising=False)
    server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.cache = tmp_path / "cache"
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "edit", [lambda x: {f"_orig_mod.{name}": x[name] for name in x}, without("output.LayerNorm"), without("word_emb")]
)
def test_missing_weights_are_refused(folder, edit):
    edit_weights(folder, edit)
    with pytest.raises(ValueError, match="of its weights are missing from its files, such as e"):
        PretrainedEncoder(folder)


def test_an_unused_pooler_may_be_missing_and_the_library_reports_it(folder, caplog):
    edit_weights(folder, without("pooler"))
    logging.getLogger("transformers").addHandler(caplog.handler)
    try:
        first = PretrainedEncoder(folder)
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if "pooler" in record.getMessage()}) == 1
    assert PretrainedEncoder(folder).fingerprint == first.fingerprint


def test_a_missing_vocabulary_is_refused(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ValueError, match="cannot be loaded"):
        PretrainedEncoder(folder)


def test_other_files_and_saving_it_again_leave_it_the_same_model(folder, tmp_path):
    stored = PretrainedEncoder(folder).fingerprint
    (folder / "results.json").write_text("{}")
    (folder / "training_args.bin").write_text("no weights")
    library.SentenceTransformer(str(folder)).save(str(tmp_path / "again"))
    for place in (folder, tmp_path / "again"):
        assert PretrainedEncoder(place, fingerprint=stored).found.matches(stored)


def with_other_pooling(folder):
    parts = [modules.Transformer(str(folder)), modules.Pooling(16, "max")]
    library.SentenceTransformer(modules=parts).save(str(folder.with_name("other")))
    shutil.copytree(folder.with_name("other") / "1_Pooling", folder / "1_Pooling")
    shutil.copy(folder.with_name("other") / "modules.json", folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: edit_weights(x, doubled),
        lambda x: edit_json(x / "config.json", layer_norm_eps=1.0),
        with_other_pooling,
    ],
)
def test_other_weights_or_settings_make_another_model(folder, change):
    stored = PretrainedEncoder(folder).fingerprint
    change(folder)
    with pytest.raises(ValueError, match="differs from the one"):
        PretrainedEncoder(folder, fingerprint=stored)


@pytest.mark.parametrize("kind", ["rounded otherwise", "of the files"])
def test_a_stored_fingerprint_fits_an_encoder_that_is_given(folder, tmp_path, kind):
    digest, first, *rest = PretrainedEncoder(folder).fingerprint.split()
    stored = " ".join([digest, str(float(first) + 2e-5), *rest])
    stored = identity._hash_of_files(folder) if kind == "of the files" else stored
    Checkpoint(ProtoNet(PretrainedEncoder(folder, fingerprint=stored))).save(tmp_path / "saved")
    loaded = Checkpoint.load(tmp_path / "saved", encoder=PretrainedEncoder(folder))
    assert loaded.model.encoder.fingerprint == stored


def test_the_library_chooses_the_files_and_they_then_serve_offline(folder, hub):
    (folder / "chat_template.jinja").write_text("query {% for m in messages %}{{ m['content'] }}{% endfor %} :")
    (folder / "unread.json").write_text("{}")
    expected = library.SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(encode(PretrainedEncoder(NAME), TEXTS), expected)
    assert not list(hub.cache.rglob("unread.json"))
    hub.go_offline()
    torch.testing.assert_close(encode(PretrainedEncoder(NAME), TEXTS), expected)


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_a_cache_that_the_library_filled_serves_offline(folder, hub, monkeypatch, is_earlier_release):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(folder.with_name("home")))
    (folder / "unread.json").write_text("{}")
    stored = identity._hash_of_files(folder) if is_earlier_release else PretrainedEncoder(folder).fingerprint
    library.SentenceTransformer(NAME)
    hub.go_offline()
    assert PretrainedEncoder(NAME, revision=FIRST, fingerprint=stored).revision == FIRST


def test_an_earlier_releases_fingerprint_is_found_on_the_hub(folder, hub):
    (folder / "unread.json").write_text("{}")
    assert PretrainedEncoder(NAME, fingerprint=identity._hash_of_files(folder)).revision == FIRST


def test_a_pickle_on_the_hub_is_not_even_downloaded(folder, hub):
    parts = [modules.Transformer(str(folder)), modules.Pooling(16), modules.Dense(16, 4)]
    hub.commits[SECOND] = folder.with_name("dense")
    library.SentenceTransformer(modules=parts).save(str(hub.commits[SECOND]))
    (hub.commits[SECOND] / "2_Dense/model.safetensors").rename(hub.commits[SECOND] / "2_Dense/pytorch_model.bin")
    with pytest.raises(ValueError, match="a pickle, which is never opened"):
        PretrainedEncoder(NAME)
    assert not list(hub.cache.rglob("*.bin"))


def move_on(hub, folder):
    hub.commits[SECOND] = shutil.copytree(folder, folder.with_name("second"))
    edit_weights(hub.commits[SECOND], doubled)


def test_an_edit_on_the_hub_leaves_a_saved_classifier_loadable(folder, hub, tmp_path):
    FewShotClassifier("proto", encoder=NAME).fit(TEXTS, [0, 1, 2]).save(tmp_path / "saved")
    move_on(hub, folder)
    shutil.rmtree(hub.cache)
    assert FewShotClassifier.load(tmp_path / "saved").predict(TEXTS).tolist() == [0, 1, 2]
    assert PretrainedEncoder(NAME).revision == SECOND


def test_a_resumed_run_uses_the_revision_that_it_began_with(folder, hub, tmp_path, monkeypatch):
    examples = [example_of(f"{text} {word}", text) for text in TEXTS for word in WORDS[2:6]]
    options = {**QUICK, "examples": examples, "encoder": NAME, "settings": None}
    unbroken = train(**options)
    with pytest.raises(SystemError):
        stopped(monkeypatch, 6, crash, **options, out=tmp_path / "run")
    move_on(hub, folder)
    assert train(**options, out=tmp_path / "run", resume=True).model.encoder.revision == FIRST
    assert_same(tmp_path / "run", unbroken)
