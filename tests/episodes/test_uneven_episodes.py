"""The sampler's Dirichlet shares, ranges and shuffled queries."""

import hashlib

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import one_hot

from fastproto.episodes import EpisodeSampler
from fastproto.episodes.draws import dirichlet_counts, subsets
from fastproto.episodes.forms import NO_CLASS
from fastproto.settings.sizes import parsed, spelled

LABELS = torch.arange(1000) % 10  # a row's class is its number modulo 10
EVERYTHING = {"way": range(2, 8), "shot": range(0, 4), "queries": 3, "dirichlet": 1, "na_rate": 0.2, "described": True}


def by_number(batches):
    """Each episode's fields, as lists."""
    episodes = [one for batch in batches for one in batch.split(1)]
    return {int(one.numbers): [x if x is None else x[0].tolist() for x in one[1:]] for one in episodes}


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list, lambda x: np.array(x, str), lambda x: np.array(x, "O")])
def test_a_seed_draws_the_episodes_of_version_0_2_0(kind):
    labels = kind([i * i % 23 - 5 for i in range(300)])
    sampler = EpisodeSampler(labels, 4, 2, 3, 0.3, 7, described=True, na_rate=0.2)
    drawn = [x.tolist() for x in sampler.sample(300, 100)]
    assert hashlib.sha256(repr(drawn).encode()).hexdigest()[:16] == "ae8b51407772ca55"


@pytest.mark.parametrize("labels", [[70_000, 4464, -1] * 4, [2**62, -(2**62), 0] * 4, [0.5, -1.0, 10.0] * 4])
def test_an_array_of_labels_has_the_classes_of_a_list(labels):
    of_array, of_list = (EpisodeSampler(x, 3, 2, 2) for x in (np.array(labels), labels))
    assert repr(of_array.classes) == repr(of_list.classes) == repr(sorted(set(labels), key=str))
    torch.testing.assert_close(of_array.sample(5), of_list.sample(5))


def test_dirichlet_shares_follow_their_distribution_and_change_only_queries():
    sampler = EpisodeSampler(LABELS, 5, 5, 15, dirichlet=2.0)
    (support, query, labels), classes = sampler.sample_with_classes(2000)
    assert support.equal(EpisodeSampler(LABELS, 5, 5, 15).sample(2000).support)
    assert query.shape == (2000, 75)
    assert (query % 10).equal(classes.gather(1, labels))
    assert torch.cat([support.flatten(1), query], 1).sort().values.diff().all()
    assert stats.chisquare(query.flatten().div(10, rounding_mode="floor").bincount()).pvalue > 0.001
    unrounded = one_hot(labels).sum(1).numpy() + np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 5))
    assert all(stats.kstest(column / 75, stats.beta(2, 8).cdf).pvalue > 0.001 for column in unrounded.T)
    assert sampler.share_capped(2000) == 0


@pytest.mark.parametrize("concentration", [1e-320, 1e-4, 0.3, 2, 1e300])
def test_shares_keep_their_total_in_any_room(concentration):
    rng = np.random.default_rng(0)
    room = rng.integers(4, 12, (500, 6)) * (np.arange(6) < rng.integers(1, 7, (500, 1)))
    room[:100] = room[:100].clip(max=4)
    totals = 4 * (room > 0).sum(1)
    counts, is_capped = dirichlet_counts(rng, concentration, totals, room)
    assert (counts.sum(1) == totals).all()
    assert ((counts >= 0) & (counts <= room)).all()
    assert ((counts == room) & (room > 0)).any(1)[is_capped].all()


def test_all_subsets_are_equally_likely():
    counts = np.tile([0, 2, 4, 5], 2000)
    drawn = subsets(np.random.default_rng(0), np.full(len(counts), 5), counts).reshape(2000, 11)
    assert (drawn[:, 6:] == np.arange(5)).all()
    for part, possible in [(drawn[:, :2], 10), (drawn[:, 2:6], 5)]:
        _, frequencies = np.unique(part, axis=0, return_counts=True)
        assert len(frequencies) == possible
        assert stats.chisquare(frequencies).pvalue > 0.001


def test_ranges_are_drawn_for_each_episode_and_each_class():
    episodes = EpisodeSampler(LABELS, range(2, 9, 3), range(1, 5), 2).sample(900)
    shots = episodes.support_mask.sum(2)
    ways = (shots > 0).sum(1)
    assert ways.unique().tolist() == [2, 5, 8]
    assert stats.chisquare(ways.unique(return_counts=True)[1]).pvalue > 0.001
    assert stats.chisquare((4 * shots[:, 0] + shots[:, 1] - 5).bincount(minlength=16)).pvalue > 0.001
    assert episodes.query_mask.sum(1).equal(2 * ways)
    assert episodes.query_mask.equal(episodes.labels != NO_CLASS)


def test_batches_have_no_padding_and_outsiders_come_from_outside():
    sampler = EpisodeSampler(LABELS, **EVERYTHING, noise=1)
    padded = sampler.sample(300)
    for batch in sampler.batches(300):
        way = batch.classes.shape[1]
        is_known = batch.labels != NO_CLASS
        assert (is_known.sum(1) == 3 * way).all()
        assert ((~is_known).sum(1) == round(0.75 * way)).all()
        assert ((batch.query % 10 == batch.classes.gather(1, batch.labels.clamp(min=0))) == is_known).all()
        for rows in (batch.query[~is_known].view(len(is_known), -1), batch.support[..., :-1].flatten(1)):
            assert (rows.unsqueeze(2) % 10 != batch.classes.unsqueeze(1)).all()
        assert batch.support[..., -1].equal(1000 + batch.classes)
        assert batch.support_mask[..., -1].all()
        assert padded.query[batch.numbers][padded.query_mask[batch.numbers]].equal(batch.query.flatten())
        assert padded.support[batch.numbers][padded.support_mask[batch.numbers]].equal(
            batch.support[batch.support_mask]
        )


@pytest.mark.parametrize("setting", [{}, EVERYTHING])
def test_an_episode_and_its_order_do_not_depend_on_the_batches(setting):
    sampler = EpisodeSampler(LABELS, **setting)
    whole = by_number(sampler.batches(40, 240, shuffled=True))
    assert whole == by_number(x for start in (270, 240, 260, 250) for x in sampler.batches(10, start, shuffled=True))
    for number, (support, query, labels, *others) in by_number(sampler.batches(40, 240)).items():
        same_support, shuffled, their_labels, *same_others = whole[number]
        assert (support, others) == (same_support, same_others)
        assert query != shuffled
        assert sorted(zip(query, labels, strict=True)) == sorted(zip(shuffled, their_labels, strict=True))


def test_a_data_loader_takes_uneven_episodes():
    sampler = EpisodeSampler(LABELS, range(2, 8), range(1, 4), 3, dirichlet=1, episodes=6)
    loader = torch.utils.data.DataLoader(torch.arange(1000), batch_sampler=sampler)
    for number, rows in enumerate(loader, sampler.next_episode):
        episode = sampler.split(rows, number)
        (expected,) = sampler.batches(1, number)
        assert episode.support[episode.support_mask].equal(expected.support[expected.support_mask])
        torch.testing.assert_close((episode.query, episode.labels), (expected.query[0], expected.labels[0]))
    with pytest.raises(ValueError, match="needs the number of the episode"):
        sampler.split(rows)


@pytest.mark.parametrize(("text", "sizes"), [("5", 5), ("5..50", range(5, 51)), ("5..50..5", range(5, 51, 5))])
def test_how_a_range_is_written(text, sizes):
    assert parsed(text) == sizes
    assert str(spelled(sizes)) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"way": range(5, 5)}, "way must be a range of numbers of at least 1, got an empty one"),
        ({"shot": range(3)}, "shot must be a range of numbers of at least 1, got 0..2"),
        ({"way": range(5, 10**30)}, "classes, and the data has 10"),
        ({"way": range(5, 11), "noise": 0.1}, "10-way needs at least 11 classes"),
        ({"shot": range(1, 97)}, "96 shots with 5 queries need 101"),
        ({"shot": 95, "dirichlet": 2}, "none has a row to spare"),
        *(({"dirichlet": x}, "dirichlet must be a positive number") for x in (0, -1, np.nan, np.inf, True, "2")),
    ],
)
def test_impossible_settings(options, message):
    with pytest.raises(ValueError, match=message):
        EpisodeSampler(LABELS, **options)
