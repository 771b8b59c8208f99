"""Reads the whole of a text that is longer than the encoder's limit, in short, overlapping windows.

A long example is the mean of its windows. A long query is whichever fits a class best: one of its windows, or their
mean. So one sentence that asks for something is not drowned by the rest. A text within the limit is encoded as it is,
and a relation is cut around its entities.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fastproto.data import example_of
from fastproto.data.examples import Examples
from fastproto.models import Encoder, Model
from fastproto.models.batches import tensors_of, with_tensors
from fastproto.models.encoders.cuts import CutTexts, note_cuts
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.scoring.encoding import concatenated, encode_all, encode_examples, rows_of
from fastproto.scoring.progress import progress_bar

MOST_CHARACTERS = 1_000_000
_WINDOW_TOKENS = 40  # about two sentences; in a longer window, one sentence counts for too little
_WINDOWS_AT_ONCE = 1024
# A sentence or a line, with the spaces after it. One that runs on is cut at a space, or anywhere if it has none.
_SENTENCE = re.compile(r".{1,400}?(?:[.!?]\s|[\n。！？।]|\Z)\s*|.{1,400}\s+|.{1,400}", re.DOTALL)
_ENCODED_DATA = re.compile(r"[A-Za-z0-9+/=_-]{200,}")

BestLogits = Callable[[Encoded], Tensor]  # each row's logit for its best class


@torch.no_grad()
def encode_shots(
    model: Model, examples: Examples, progress: bool = False, rows: Sequence[int] | None = None
) -> Encoded:
    """A row for each example. A model that keeps the state of every token can hold only the start of a long one."""
    if model.encoder.reads_vectors:
        return encode_examples(model, examples, progress)

    def mean_of(windows: Examples) -> Encoded | None:
        return _mean(_joined([encode_examples(model, some) for some in _in_batches(windows)]))

    def can_average() -> bool:
        return _mean(encode_examples(model, [example_of("a text")])) is not None

    return _encode(model, examples, mean_of, progress, rows, can_average)


@torch.no_grad()
def encode_queries(
    model: Model, queries: Examples, best_logits: BestLogits, progress: bool = False, rows: Sequence[int] | None = None
) -> Encoded:
    """A row for each query. `rows` are the numbers that an error names them by; by default they count from 1."""
    if model.encoder.reads_vectors:
        return encode_examples(model, queries, progress)

    def best_of(candidates: Encoded) -> Encoded:
        return rows_of(candidates, best_logits(candidates).argmax().view(1))

    def best_window(windows: Examples) -> Encoded:
        kept = []
        for some in _in_batches(windows):
            encoded = encode_examples(model, some)
            kept.append(encoded if _are_vectors(encoded) else best_of(encoded))  # token states are too large to keep
        candidates = _joined(kept)
        mean = _mean(candidates)
        return best_of(candidates if mean is None else concatenated(candidates, mean))

    return _encode(model, queries, best_window, progress, rows, lambda: True)


def _encode(
    model: Model,
    examples: Examples,
    one_row_of: Callable[[Examples], Encoded],
    progress: bool,
    rows: Sequence[int] | None,
    takes_windows: Callable[[], bool],
) -> Encoded:
    """Tokenizing tells which texts are long, so that short ones cost nothing more."""
    _check_lengths(examples, rows or range(1, len(examples) + 1))
    cuts = CutTexts()
    with cuts.collecting():
        inputs = model.encoder.placed(model.encoder.inputs_of(examples))
    long = [i for i in cuts.rows if examples[i].head is None]
    if long and not takes_windows():
        long = []
    note_cuts(sorted(set(cuts.rows) - set(long)), cuts.total, cuts.limit)
    if not long:
        return encode_all(for_scoring(model).eval(), inputs, progress)

    short = sorted(set(range(len(examples))) - set(long))
    with CutTexts().collecting(), progress_bar(len(long), "long text", progress) as bar:
        parts = [encode_examples(model, [examples[i] for i in short], progress)] if short else []
        for i in long:
            windows = windows_of(examples[i].as_text(), model.encoder, cuts.limit)
            parts.append(one_row_of(list(map(example_of, windows))))
            bar.update()
    return rows_of(_joined(parts), torch.tensor(short + long).argsort())


def _check_lengths(examples: Examples, rows: Sequence[int]) -> None:
    for row, example in zip(rows, examples, strict=True):
        length = len(example.as_text())
        if length > MOST_CHARACTERS:
            raise ValueError(
                f"the text of row {row} has {length:,} characters, and a classifier reads at most {MOST_CHARACTERS:,}"
            )


def windows_of(text: str, encoder: Encoder, limit: int) -> list[str]:
    """Distinct runs of whole sentences that fit in `limit` tokens. Each starts about half-way through the last."""
    (overhead,) = encoder.token_counts([""])
    size = max(1, min(_WINDOW_TOKENS, limit - overhead))
    sentences = _SENTENCE.findall(_ENCODED_DATA.sub(lambda run: run[0][:200], text))
    pieces = _pieces(sentences, encoder, overhead, size, size // 2)
    windows = []
    start = 0
    stop = 0
    while stop < len(pieces):
        stop = start + 1
        tokens = pieces[start][1]
        while stop < len(pieces) and tokens + pieces[stop][1] <= size:
            tokens += pieces[stop][1]
            stop += 1
        windows.append("".join(piece for piece, _ in pieces[start:stop]).strip())
        start += math.ceil((stop - start) / 2)
    return list(dict.fromkeys(filter(None, windows)))


def _pieces(texts: list[str], encoder: Encoder, overhead: int, most: int, most_if_split: int) -> list[tuple[str, int]]:
    """The texts with their numbers of tokens. One with more than `most` is halved until its parts are small."""
    counts = [max(1, count - overhead) for count in encoder.token_counts(texts)]
    pieces = []
    for text, count in zip(texts, counts, strict=True):
        if count <= most or len(text) == 1:
            pieces.append((text, count))
        else:
            middle = text.rfind(" ", len(text) // 4, len(text) // 2) + 1 or len(text) // 2
            pieces += _pieces([text[:middle], text[middle:]], encoder, overhead, most_if_split, most_if_split)
    return pieces


def _in_batches(windows: Examples) -> Iterator[Examples]:
    return (windows[start : start + _WINDOWS_AT_ONCE] for start in range(0, len(windows), _WINDOWS_AT_ONCE))


def _joined(parts: list[Encoded]) -> Encoded:
    """Joins by halves, so that no row is copied once for every part."""
    middle = len(parts) // 2
    return concatenated(_joined(parts[:middle]), _joined(parts[middle:])) if middle else parts[0]


def _are_vectors(encoded: Encoded) -> bool:
    return all(x.dim() == 2 and x.is_floating_point() for x in tensors_of(encoded))


def _mean(windows: Encoded) -> Encoded | None:
    """One row, as long as the windows' vectors are on average. Token states have no mean."""
    if not _are_vectors(windows):
        return None
    means = [torch.nn.functional.normalize(x.mean(0, keepdim=True)) * x.norm(dim=1).mean() for x in tensors_of(windows)]
    return with_tensors(windows, means)
