"""Tunes a pretrained encoder to a fixed set of classes.

Each example is classified against the prototypes of all classes, from which it is itself left out. The prototypes come
from a bank that holds every example's latest vector, so a step encodes only its own batch. Unlabelled rows,
under their guessed classes, are drawn to the prototypes, and are part of them only within their batch.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.classifier.guessing import Guesser
from fastproto.classifier.windows import encode_shots
from fastproto.data.examples import Examples
from fastproto.devices import upload
from fastproto.models import Model
from fastproto.models.batches import Batch, select_rows
from fastproto.models.model import Encoded
from fastproto.ops.class_scores import class_scores
from fastproto.ops.segment_pool import segment_pool
from fastproto.scoring.encoding import evaluating
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import Shots
from fastproto.scoring.progress import progress_bar

SCALE = 20.0  # of the cosines
BATCH = 32
_WARM_UP = 0.1  # the share of the steps in which the rate rises
_MOST_EXAMPLES_SEEN = 40_000  # a large set gets fewer epochs, and at least two
_KEPT_CHANGE = 0.8  # of each weight's change; going part of the way back keeps more of what the encoder knew
_MOST_HELD_OUT = 1000
_LARGE_MODEL = 50_000_000  # parameters


class Schedule(NamedTuple):
    epochs: int
    rate: float


def schedule_for(encoder: nn.Module, rows: int) -> Schedule:
    is_large = sum(x.numel() for x in encoder.parameters()) > _LARGE_MODEL
    epochs, rate = (8, 4e-5) if is_large else (10, 1e-4)
    return Schedule(max(2, min(epochs, _MOST_EXAMPLES_SEEN // rows)), rate)


def prototype_loss(vectors: Tensor, rows: Tensor, bank: Tensor, classes: Tensor, class_count: int) -> Tensor:
    """`vectors` are those of the bank's `rows`, at unit length. A row whose class is −1 is in no prototype."""
    truth = classes[rows]
    sums = segment_pool(bank, classes.index_fill(0, rows, -1), class_count, "sum")
    sums = sums + segment_pool(vectors, truth, class_count, "sum")
    logits = class_scores(vectors, sums.unsqueeze(1), metric="cosine", scale=SCALE)
    without_itself = (sums[truth] - vectors)[:, None, None]
    own = class_scores(vectors.unsqueeze(1), without_itself, metric="cosine", scale=SCALE).squeeze(1)
    return functional.cross_entropy(logits.scatter(1, truth.unsqueeze(1), own), truth)


def _batches(rows: Tensor, lengths: Tensor) -> Iterator[Tensor]:
    """Texts of about one length go together, so that little is padding."""
    noisy_lengths = lengths[rows] * (1 + 0.3 * torch.rand(len(rows)))
    batches = rows[noisy_lengths.argsort()].tensor_split(math.ceil(len(rows) / BATCH))
    return (batches[number] for number in torch.randperm(len(batches)).tolist())


def spare_examples(shots: Shots, wanted: int) -> Fold | None:
    """One of each class that keeps at least two; and more, up to half of a class, until there are `wanted`."""
    classes = shots.classes[: shots.example_count]
    groups = torch.arange(len(classes)) if shots.groups is None else shots.groups[: len(classes)]
    sizes = classes[groups.unique()].bincount(minlength=int(shots.classes.max()) + 1)
    left = sizes.clone()
    held_out = torch.empty(0, dtype=torch.int64)
    for fold in shots.folds(len(classes)):
        own = classes[groups[fold.held_out]]
        after = left - own.bincount(minlength=len(sizes))
        rows = fold.held_out[((after >= 2) & (2 * after >= sizes))[own]]
        rows = rows[: wanted - len(held_out) if len(held_out) else max(wanted, _MOST_HELD_OUT)]
        left -= classes[groups[rows]].bincount(minlength=len(sizes))
        held_out = torch.cat([held_out, rows])
        if len(held_out) >= wanted:
            break
    is_kept = ~torch.isin(groups, groups[held_out])
    return Fold(is_kept.nonzero().flatten(), held_out) if len(held_out) else None


class _Tuner:
    def __init__(self, model: Model, inputs: Batch, shots: Shots, rate: float, steps: int) -> None:
        self.model = model
        self.inputs = inputs
        self.shot_count = len(shots.classes)
        self.fill_bank(shots.encoded)
        self.class_count = int(shots.classes.max()) + 1
        # A few examples would move a few rows of the word table, and its dense gradient would double a step's cost.
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
        self.parameters = [x for x in model.parameters() if x.requires_grad]
        self.first_weights = [x.detach().clone() for x in self.parameters]
        self.optimizer = torch.optim.AdamW(self.parameters, rate, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / (_WARM_UP * steps + 1), (1 - step / steps) / (1 - _WARM_UP))
        )

    def fill_bank(self, shots: Encoded) -> None:
        vectors = functional.normalize(self.model.vectors_in(shots), dim=-1)
        self.bank = functional.pad(vectors, (0, 0, 0, len(self.inputs.mask) - len(vectors)))

    def step(self, rows: Tensor, classes: Tensor) -> None:
        vectors = functional.normalize(self.model.encoder(select_rows(self.inputs, rows)), dim=-1)
        rows = upload(rows, vectors.device)
        prototype_loss(vectors, rows, self.bank, upload(classes, vectors.device), self.class_count).backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.bank[rows] = vectors.detach() * (rows < self.shot_count).unsqueeze(1)

    @torch.no_grad()
    def finish(self) -> None:
        for parameter, first in zip(self.parameters, self.first_weights, strict=True):
            parameter.lerp_(first, 1 - _KEPT_CHANGE)


def _rows_to_learn_from(classes: Tensor) -> Tensor:
    """A row that is alone in its class has no prototype of its own to be drawn to."""
    return ((classes >= 0) & ((classes + 1).bincount()[classes + 1] > 1)).nonzero().flatten()


def finetune(
    model: Model, examples: Examples, shots: Shots, fold: Fold | None, guesser: Guesser | None, progress: bool = False
) -> Encoded:
    """Tunes the model's encoder in place. `examples` are all the rows of `shots`. The result is repeatable.

    The examples that `fold` does not keep sit out the first half of the epochs. This gives all rows' vectors at the
    end of that half, for a calibration that learnt examples would flatter. The `guesser` is left as it was
    then, too.
    """
    inputs = model.encoder.inputs_of([*examples, *(guesser.candidates if guesser else ())])
    lengths = inputs.mask.sum(1)
    epochs, rate = schedule_for(model.encoder, len(examples))
    at_first = shots.classes.clone()
    if fold is not None:
        at_first[: shots.example_count] = -1
        at_first[fold.kept] = shots.classes[fold.kept]
    plan = [at_first] * (epochs // 2) + [shots.classes] * (epochs - epochs // 2)
    if not len(_rows_to_learn_from(at_first)) or not shots.classes.any():
        raise ValueError("fine-tuning needs at least two classes, and one with two examples or a description")
    guessed = guesser.rows_an_epoch if guesser else 0
    steps = sum(math.ceil((len(_rows_to_learn_from(classes)) + guessed) / BATCH) for classes in plan)
    tuner = _Tuner(model, inputs, shots, rate, steps)
    device = model.encoder.device
    vectors = shots.encoded

    with torch.random.fork_rng([device] * (device.type == "cuda")), progress_bar(steps, "step", progress) as bar:
        torch.manual_seed(0)
        if guesser:
            guesser.guess(fold)
        for epoch, classes in enumerate(plan):
            if epoch == epochs // 2:
                with evaluating(model):
                    vectors = encode_shots(model, examples)
                    if guesser:
                        guesser.encode_again(model, vectors)
                        guesser.guess(None)
                tuner.fill_bank(vectors)
            model.train()
            learnt = _rows_to_learn_from(classes)
            if guesser:
                learnt = torch.cat([learnt, len(classes) + guesser.draw()])
                classes = torch.cat([classes, guesser.classes])
            for rows in _batches(learnt, lengths):
                with torch.enable_grad():
                    tuner.step(rows, classes)
                bar.update()
    tuner.finish()
    model.eval()
    return vectors
