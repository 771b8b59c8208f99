"""Fixed episodes in a file, as FewRel's leaderboard gives them: writes such a file, and answers one."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.arguments import argument, check_at_least
from fastproto.data.descriptions import Descriptions
from fastproto.data.episode_file import NONE_OF_THE_ABOVE, Question, read_episodes, sentence_json, write_episodes
from fastproto.data.examples import TEXTS, Examples, kind_of
from fastproto.data.limits import JSON_LINE
from fastproto.data.reading import as_examples
from fastproto.data.source import PathLike
from fastproto.devices import chunk_size
from fastproto.episodes.distinct import distinct
from fastproto.episodes.evaluation.run import sampler_for
from fastproto.episodes.forms import NO_CLASS
from fastproto.episodes.none_of_the_above import threshold_for
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.heads.base import ClassGroup
from fastproto.models.through_forward import for_scoring
from fastproto.models.transduction import refuse_transductive
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import RowEncoder, evaluating, refuse_nan, with_descriptions
from fastproto.scoring.head_selection import EPISODES_TO_CHOOSE_BY, choose_head_for_episodes
from fastproto.scoring.intervals import format_interval, wilson_interval
from fastproto.scoring.progress import progress_bar
from fastproto.scoring.resolving import ModelChoice, Source
from fastproto.settings.evaluation import EPISODE_OPTIONS, EvaluationConfig, check_threshold
from fastproto.settings.sizes import refuse_ranges

_NUMBERS_AT_ONCE = 1 << 21  # of a batch's encoded sentences


def save_episodes(path: PathLike, examples: Examples, **options: Any) -> None:
    """Writes the episodes that `evaluate` runs for the same options. Each query is an entry, with all its shots.

    The options are `way`, `shot`, `queries`, `episodes`, `noise`, `seed`, `drop_small_classes`, `na_rate` and
    `dirichlet`.
    """
    config = EvaluationConfig.of_only(EPISODE_OPTIONS, options)
    refuse_ranges("all episodes of a file have one size", way=config.way, shot=config.shot)
    examples = distinct(as_examples(examples, "examples"))
    if kind_of(examples) != TEXTS:
        raise ValueError(f"a file of episodes holds texts, and these are {kind_of(examples)}")
    check_at_least(1, shot=options.get("shot", 1))
    sampler = sampler_for(examples, config)
    sentences = list(map(sentence_json, examples))
    sentences_written = config.episodes * sampler.query_count * (sampler.way * sampler.shot + 1)
    size = sentences_written * sum(map(len, sentences)) // len(sentences)
    if size > JSON_LINE:
        raise ValueError(
            f"these episodes would take {size / 1e9:,.1f} GB, since each query repeats its shots, and the limit is "
            f"{JSON_LINE / 1e9:.1f}; lower {argument('episodes')} or {argument('queries')}"
        )
    write_episodes(path, sentences, _questions_of(sampler, config.episodes))


def _questions_of(sampler: EpisodeSampler, episodes: int) -> Iterator[Question]:
    for number in range(episodes):
        episode, classes = sampler.sample_with_classes(1, number)
        support, query, labels = (x[0].tolist() for x in episode)
        names = [str(sampler.classes[position]) for position in classes[0].tolist()]
        for row, label in zip(query, labels, strict=True):
            yield Question(support, row, names, NONE_OF_THE_ABOVE if label == NO_CLASS else label)


def predict_episodes(
    path: PathLike,
    checkpoint: Source | None = None,
    *,
    descriptions: Descriptions | None = None,
    na_rate: float = 0.0,
    na_threshold: float | None = None,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    shortlist: int | None = None,
    device: torch.device | str | None = None,
    precision: str | None = None,
    progress: bool = False,
) -> list[int]:
    """For each episode of the file, the position of its query's class from 0, or −1 for none of the above.

    That is the answer below `na_threshold`, or else for the share `na_rate` of the queries. The other arguments are
    those of `evaluate`.
    """
    if not 0 <= na_rate < 1:
        raise ValueError(f"{argument('na_rate')} must be a share of the queries, from 0 to below 1; got {na_rate}")
    check_threshold(na_threshold)
    examples, questions = read_episodes(path)
    network = ModelChoice(checkpoint, encoder, model, shortlist, device, precision).resolve(examples).model
    refuse_transductive(network)  # an entry has a single query
    shots = torch.tensor([question.support for question in questions])
    query = torch.tensor([[question.query] for question in questions])
    support = shots
    rows: Examples = examples
    if descriptions is not None:
        classes, positions = _classes_of(path, questions)
        rows = with_descriptions(network, examples, classes, descriptions)
        support = torch.cat([shots, len(examples) + positions.unsqueeze(-1)], -1)
    with evaluating(network):
        inputs = network.encoder.placed(network.encoder.inputs_of(rows))
        encode = RowEncoder(for_scoring(network), inputs, len(rows), progress)
        if has_undecided_head(network):
            network = choose_head_for_episodes(network, encode, shots.unique_consecutive(dim=0)[:EPISODES_TO_CHOOSE_BY])
        logits, answers = _best_classes(for_scoring(network), encode, support, query, shortlist, progress)
    if na_threshold is None and na_rate:
        na_threshold = threshold_for(logits, na_rate)
    if na_threshold is not None:
        answers = answers.masked_fill(logits < na_threshold, NONE_OF_THE_ABOVE)
    _note_accuracy(questions, answers.tolist())
    return answers.tolist()


def _classes_of(path: PathLike, questions: Sequence[Question]) -> tuple[list[str], Tensor]:
    """All the classes that the file names, and each episode's (E, N) as positions among those."""
    position_of: dict[str, int] = {}
    positions = []
    for number, question in enumerate(questions, 1):
        if question.classes is None:
            raise ValueError(f"{path}, episode {number}: {argument('descriptions')} needs its classes in 'relation'")
        positions.append([position_of.setdefault(name, len(position_of)) for name in question.classes])
    return list(position_of), torch.tensor(positions)


def _best_classes(
    model: Model, encode: RowEncoder, support: Tensor, query: Tensor, shortlist: int | None, progress: bool
) -> tuple[Tensor, Tensor]:
    """From row numbers (E, N, K) and (E, 1) to each episode's best logit and its class, on the CPU."""
    numbers = max((support[0].numel() + 1) * encode.numbers_per_row, model.numbers_to_prepare(encode.features))
    size = 1 if shortlist else max(1, chunk_size(_NUMBERS_AT_ONCE, model.encoder.device) // numbers)
    found = []
    with progress_bar(len(support), "episode", progress) as bar:
        for some_support, some_query in zip(support.split(size), query.split(size), strict=True):
            (classes,) = model.prepare_groups([ClassGroup(encode(some_support.squeeze(0)), None)], shortlist)
            found.append([x.flatten() for x in classes.topk(model.as_query(encode(some_query.squeeze(0))), 1)])
            bar.update(len(some_support))
    logits, answers = (torch.cat(field).cpu() for field in zip(*found, strict=True))
    refuse_nan(logits)
    return logits, answers


def _note_accuracy(questions: Sequence[Question], answers: Sequence[int]) -> None:
    if all(question.answer is not None for question in questions):
        right = sum(question.answer == answer for question, answer in zip(questions, answers, strict=True))
        interval = format_interval(*wilson_interval(right, len(answers)), 2)
        text = f"{right / len(answers):.2%} agree with the answers in the file: {right:,} of {len(answers):,}"
        logging.getLogger("fastproto").info(f"{text}, {interval}")
