"""Folders of images, and their encoder."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from fastproto import FewShotClassifier
from fastproto.checkpoint import Checkpoint
from fastproto.cli import main
from fastproto.data import DataError, read_examples
from fastproto.data.formats.options import ReadOptions
from fastproto.data.images import image_file, pixels_of
from fastproto.data.reading import stream_queries
from fastproto.data.writing import write_rows
from fastproto.episodes import evaluate, train
from fastproto.episodes.distinct import distinct_places
from fastproto.models import Head, ImageEncoder, Model, ProtoHead

Image = pytest.importorskip("PIL.Image")
transformers = pytest.importorskip("transformers")

COLOURS = {"cold/blue": (20, 20, 200), "cold/green": (20, 200, 20), "red": (200, 20, 20)}
QUICK = {"steps": 2, "batch": 1, "way": 3, "shot": 2, "queries": 1}


def picture(colour, seed):
    noise = np.random.default_rng([seed, *colour]).integers(0, 50, (8, 8, 3))
    return Image.fromarray(np.uint8(noise + colour)).resize((32, 32), Image.Resampling.BILINEAR)


def write_classes(root, seeds=range(6)):
    for label, colour in COLOURS.items():
        (root / label).mkdir(parents=True)
        for seed in seeds:
            picture(colour, seed).save(root / label / f"{seed}.{['png', 'JPG', 'jpeg'][seed % 3]}", quality=98)
    return root


def decoded(path):
    image = image_file(path)
    return np.asarray(pixels_of(image.path, image.digest))


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "images")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random DINOv2 with 4 patches of 8 features."""
    path = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.3)).save_pretrained(path)
    settings = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    (path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "BitImageProcessor", **settings})
    )
    return str(path)


def test_a_class_is_named_by_its_path_and_other_files_are_passed_over(folder):
    for name in ["red/.hidden.png", "red/._0.png", "red/Thumbs.db", "__MACOSX/red/0.png", "red/notes.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("no image")
    with pytest.warns(UserWarning, match=r"are not read \(1\): 'red/notes.txt'"):
        images = read_examples(folder)
    assert [x.label for x in images] == [label for label in COLOURS for _ in range(6)]
    assert images[0].as_written() == str(folder / "cold/blue/0.png")
    assert len(read_examples(folder / "cold/blue", folder / "red/1.JPG", labelled=False)) == 7


def test_images_of_another_kind_are_not_taken_for_texts(tmp_path):
    (tmp_path / "red").mkdir()
    picture(COLOURS["red"], 0).save(tmp_path / "red/0.bmp")
    with pytest.warns(UserWarning), pytest.raises(DataError, match="holds no PNG or JPEG images; convert"):
        read_examples(tmp_path)


def test_folders_that_can_be_meant_in_two_ways_are_refused(tmp_path, folder):
    for split in ("train", "Test"):
        write_classes(tmp_path / "wrapper/all" / split, [0])
    assert [x.label for x in read_examples(tmp_path / "wrapper/all", split="test")] == list(COLOURS)
    picture((0, 0, 0), 0).save(folder / "cold/loose.png")
    (tmp_path / "loop/a").mkdir(parents=True)
    (tmp_path / "loop/a/b").symlink_to(tmp_path / "loop")
    for path, message in [
        (tmp_path / "wrapper/all", "has the splits Test, train; choose with split"),
        (tmp_path / "wrapper", "has the splits Test, train; name the folder of one"),
        (folder, "cold/blue lies in .*cold, and both hold images"),
        (folder / "red", "has no folder for each class"),
        (folder / "red/0.png", "is one image, which has no label"),
        (tmp_path / "loop", "is a link to a folder that holds it"),
    ]:
        with pytest.raises(DataError, match=message):
            read_examples(path)


@pytest.mark.parametrize("name", ["0.png", "1.JPG"])
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:20], lambda x: x[:-60], lambda x: b"<html>" + x])
def test_a_damaged_image_is_named(folder, name, damage):
    path = folder / "red" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"red/{name} is (a )?damaged"):
        read_examples(folder)
    with pytest.raises(DataError, match=f"red/{name} is"):
        stream_queries(folder, ReadOptions())


def test_an_image_past_a_limit_is_refused(tmp_path):
    for size, message in [((8193, 8192), "more than the limit of 67,108,864 pixels"), ((1, 101), "at most 100 times")]:
        Image.new("1", size).save(tmp_path / "a.png")
        with pytest.raises(DataError, match=message):
            image_file(tmp_path / "a.png")


def test_every_kind_of_image_gives_the_pixels_that_a_viewer_shows(tmp_path):
    grey = np.uint8(np.arange(24).reshape(4, 6) * 10)
    plain = Image.fromarray(grey)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    ink = Image.merge("LA", [Image.new("L", plain.size, 0), Image.fromarray(255 - grey)])
    chalk = Image.merge("LA", [Image.new("L", plain.size, 255), plain]).convert("RGBA")
    for image, options in [
        (plain, {}),
        (plain.convert("P"), {}),
        (Image.fromarray(np.uint16(grey) * 257), {}),
        (plain.rotate(90, expand=True), {"exif": sideways}),
        (ink, {}),
        (chalk, {}),
    ]:
        image.save(tmp_path / "a.png", **options)
        assert np.array_equal(decoded(tmp_path / "a.png"), np.stack([grey] * 3, -1)), image.mode
        assert image_file(tmp_path / "a.png").size == (6, 4)
    plain.rotate(90, expand=True).convert("CMYK").save(tmp_path / "a.jpg", exif=sideways, quality=100)
    assert np.abs(decoded(tmp_path / "a.jpg") - np.int64(grey)[..., None]).max() <= 3


def test_copies_are_left_out_even_if_they_were_saved_again(tmp_path):
    folder = write_classes(tmp_path, range(20))
    shutil.copy(folder / "red/0.png", folder / "red/copy.png")
    Image.open(folder / "red/3.png").save(folder / "red/packed.png", compress_level=0)
    Image.open(folder / "red/6.png").resize((64, 64), Image.Resampling.NEAREST).save(folder / "red/scaled.png")
    assert distinct_places(read_examples(folder)).tolist() == list(range(60))


def test_the_encoder_gives_what_transformers_does_and_encodes_an_image_once(folder, tiny):
    images = read_examples(folder)[:3]
    processor = transformers.AutoImageProcessor.from_pretrained(tiny)
    with torch.no_grad():
        pixels = processor([Image.open(x.path) for x in images], return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(tiny)(**pixels)
    for encoded in (6, 0):
        encoder = ImageEncoder(tiny)
        inputs = encoder.inputs_of(images)
        torch.testing.assert_close(encoder(inputs), nn.functional.normalize(expected.pooler_output))
        torch.testing.assert_close(encoder.maps_of(inputs), expected.last_hidden_state[:, 1:])
        assert encoder.encoded == encoded
    for size in [(1, 1), (5, 3), (3, 5)]:
        flat = encoder.found.pixels(Image.new("RGB", size, (200, 20, 20)))
        torch.testing.assert_close(flat, encoder.found.pixels(Image.new("RGB", (20, 20), (200, 20, 20))))


def test_a_file_that_changes_after_it_was_read_is_not_cached_as_the_old_one(folder, tiny):
    images = read_examples(folder)
    shutil.copy(images[1].path, images[0].path)
    with pytest.raises(DataError, match=r"0\.png has changed since it was read"):
        evaluate(images, encoder=tiny, way=3, shot=2, queries=2)


class NearestPatches(Head):
    takes_maps = True

    def forward(self, support, query, support_mask=None):
        assert query.shape[1:] == (4, 8)
        return -torch.cdist(query.flatten(1), support.mean(1).flatten(1))


def test_episodes_on_images(folder, tiny, monkeypatch):
    monkeypatch.setattr("fastproto.scoring.resolving.DEFAULT_IMAGE_ENCODER", tiny)
    images = read_examples(folder)
    options = {"way": 3, "shot": 2, "queries": 2, "episodes": 5}
    assert evaluate(images, **options).accuracy == evaluate(images, model=NearestPatches, **options).accuracy == 1
    own = Model(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), ProtoHead())
    with pytest.warns(UserWarning, match="trained on 3 of these"):
        assert evaluate(images, train(images, own, **QUICK), **options).accuracy == 1
    picture((0, 0, 0), 0).resize((9, 9)).save(folder / "red/small.png")
    with pytest.raises(ValueError, match=r"needs images of one size.*small\.png has 9 × 9"):
        evaluate(read_examples(folder), own, **options)


def test_a_tuned_encoder_is_saved_and_a_changed_one_is_refused(folder, tiny, tmp_path):
    images = read_examples(folder)
    copy = shutil.copytree(tiny, tmp_path / "copy")
    tuned = train(images, "proto", encoder=str(copy), finetune=True, out=tmp_path / "run", **QUICK).model.encoder
    inputs = tuned.inputs_of(images)
    assert torch.equal(Checkpoint.load(tmp_path / "run").model.encoder(inputs), tuned(inputs))
    assert not torch.equal(ImageEncoder(tiny)(inputs), tuned(inputs))
    settings = json.loads((copy / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").write_text(json.dumps(settings | {"do_normalize": False}))
    with pytest.raises(ValueError, match="differs from the one that this model was made with"):
        Checkpoint.load(tmp_path / "run")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="a pickle is never opened"):
        ImageEncoder(copy)


def test_the_commands_take_images(folder, tiny, tmp_path, capsys):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr()

    new = write_classes(tmp_path / "new", [9])
    saved = tmp_path / "classifier"
    training = run(
        f"train {folder} --encoder {tiny} --model hatt --way 3 --shot 2 --queries 1 --steps 2 --out {saved}1"
    )
    assert "3 classes, 18 images;" in training.out + training.err
    run(f"fit {folder} --encoder {tiny} --out {saved}")
    assert json.loads(run(f"evaluate {new} --classifier {saved} --json").out)["accuracy"] == 1
    for source in [f"--classifier {saved}", f"--support {folder} --encoder {tiny}"]:
        rows = list(csv.DictReader(io.StringIO(run(f"predict {new} {source}").out)))
        assert [(x["text"], x["label"]) for x in rows] == [(str(new / label / "9.png"), label) for label in COLOURS]
    sheet = tmp_path / "todo.csv"
    run(f"suggest {new} --classifier {saved} --out {sheet}")
    rows = list(csv.DictReader(io.StringIO(sheet.read_text())))
    write_rows(sheet, [rows[0] | {"label": "novel"}, *rows[1:]])
    run(f"fit {sheet} --add --out {saved}")
    assert FewShotClassifier.load(saved).snapshot().contents.labels[18:].tolist() == ["novel"]
    assert read_examples(sheet) == [image_file(rows[0]["text"], "novel")]
    shutil.copy(folder / "red/0.png", rows[0]["text"])
    with pytest.raises(DataError, match=r"line 2: .*9\.png is not the image that was suggested"):
        read_examples(sheet)
    with pytest.raises(ValueError, match="the model takes images, and these are texts"):
        FewShotClassifier.load(saved).predict(["a text"])


@pytest.mark.parametrize("finetune", [False, True])
def test_a_bundle_answers_without_its_encoder(folder, tiny, tmp_path, finetune):
    images = read_examples(folder)
    encoder = ImageEncoder(shutil.copytree(tiny, tmp_path / "encoder"), finetune)
    for weight in encoder.pretrained_parameters():
        weight.detach().mul_(1.1)
    classifier = FewShotClassifier(Model(encoder, ProtoHead()), bundle=not finetune)
    classifier.fit(images[::2], [x.label for x in images[::2]]).save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "encoder")
    FewShotClassifier.load(tmp_path / "saved", model=ProtoHead()).save(tmp_path / "again")
    loaded = FewShotClassifier.load(tmp_path / "again", model=ProtoHead())
    np.testing.assert_allclose(loaded.predict_proba(images), classifier.predict_proba(images), atol=1e-5)
