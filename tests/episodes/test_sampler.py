import pytest
import torch

from fastproto.episodes import EpisodeSampler

LABELS = torch.arange(16).repeat(12)[:-5]


def test_episodes_are_well_formed_and_uniform():
    support, query, labels = EpisodeSampler(LABELS, 4, 3, 2).sample(6000)
    classes = LABELS[support[:, :, 0]]
    assert (LABELS[support] == classes[..., None]).all()
    assert torch.equal(LABELS[query], classes.gather(1, labels))
    for distinct in (classes, torch.cat([support.flatten(1), query], 1)):
        assert distinct.sort().values.diff().all()
    for rows in (support[..., 0], query):
        expected = rows.numel() / 16 / LABELS.bincount()[LABELS]
        assert ((rows.flatten().bincount() - expected).abs() < 5 * expected.sqrt()).all()


def test_the_seed_fixes_the_series_however_it_is_cut():
    whole, sampler = EpisodeSampler(LABELS, seed=3).sample(600), EpisodeSampler(LABELS, seed=3)
    assert torch.equal(torch.cat([sampler.sample(150, start).query for start in range(0, 600, 150)]), whole.query)
    assert not torch.equal(EpisodeSampler(LABELS, seed=4).sample(600).query, whole.query)


def test_noise_brings_shots_from_outside_and_changes_nothing_else():
    clean, noisy = (EpisodeSampler(LABELS, noise=noise).sample(2000) for noise in (0, 0.3))
    changed = clean.support != noisy.support
    assert changed.double().mean() == pytest.approx(0.3, abs=0.01)
    inside = (LABELS[noisy.support][..., None] == LABELS[clean.support[:, None, None, :, 0]]).any(-1)
    assert torch.equal(inside, ~changed)
    assert torch.equal(clean.query, noisy.query)


def test_small_classes():
    labels = ["a"] * 20 + ["b"] * 20 + ["c"] * 4
    with pytest.raises(ValueError, match=r"class 'c' has 4 rows.* need 10; drop_small_classes=True"):
        EpisodeSampler(labels, way=2)
    with pytest.warns(UserWarning, match="left out 1 of 3 classes"):
        assert EpisodeSampler(labels, way=2, drop_small_classes=True).sample(50).support.max() < 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"way": 20}, "need 20 classes, and the data has 16"),
        ({"way": 16, "noise": 0.1}, "at least 17 classes, and the data has 16"),
        ({"noise": 30}, "noise must be from 0 to 1"),
        ({"noise": float("nan")}, "noise must be from 0 to 1"),
        ({"shot": 0}, "shot must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
    ],
)
def test_impossible_settings(options, message):
    with pytest.raises(ValueError, match=message):
        EpisodeSampler(LABELS, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_as_the_batch_sampler_of_a_data_loader(workers):
    images = torch.randn(len(LABELS), 3, 2, 2)
    data = torch.utils.data.TensorDataset(images, LABELS)
    sampler = EpisodeSampler([label for _, label in data], 4, 3, 2, episodes=3)
    loader = torch.utils.data.DataLoader(data, batch_sampler=sampler, num_workers=workers)
    assert len(loader) == 3
    two_passes = [sampler.split(batch) for _ in range(2) for batch, _ in loader]
    expected = EpisodeSampler(LABELS, 4, 3, 2).sample(6)
    for (support, query, labels), *rows in zip(two_passes, *expected, strict=True):
        torch.testing.assert_close((support, query, labels), (images[rows[0]], images[rows[1]], rows[2]))


def test_an_endless_sampler():
    sampler = EpisodeSampler(LABELS)
    assert sampler
    assert len(next(iter(sampler))) == 50
    with pytest.raises(TypeError, match="endless"):
        len(sampler)
    with pytest.raises(ValueError, match="the 50 rows of one episode"):
        sampler.split(torch.ones(49, 2))
