"""Encodes many examples once, without gradients, for evaluation and prediction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.arguments import argument
from fastproto.data.descriptions import Descriptions, descriptions_of
from fastproto.data.examples import IMAGES, TEXTS, Examples, kind_of
from fastproto.data.lazy_rows import LazyRows
from fastproto.devices import upload
from fastproto.models import Model, VectorEncoder
from fastproto.models.batches import Batch, first_tensor, map_tensors, select_rows, tensors_of, with_tensors
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.scoring.progress import progress_bar

_MOST_BYTES_KEPT = 1 << 31


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module is in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def refuse_nan(*logits: Tensor) -> None:
    if any(x.isnan().any() for x in logits):
        raise ValueError("the model's logits hold NaN, so its weights are damaged or its inputs are too large")


def refuse_maps(model: Model) -> None:
    """For the classifier and all that stands on it."""
    if model.takes_maps:
        raise ValueError(
            f"the head {model.name} takes feature maps, and a classifier keeps one vector for each example; such a "
            "head works in train, and in evaluate on episodes"
        )


def rows_of(batch: Batch, rows: Tensor) -> Batch:
    """`select_rows`, by numbers that may be on the CPU."""
    return select_rows(batch, upload(rows, first_tensor(batch).device))


@torch.no_grad()
def encode_all(model: Model, inputs: Batch, progress: bool = False) -> Encoded:
    """Encodes the rows of `inputs` a chunk at a time. Only a slow encoder shows its `progress`."""
    count = len(first_tensor(inputs))
    chunks = model.encoder.chunks(inputs)
    encoded = None
    unit = "image" if IMAGES in model.encoder.reads else "text"
    with progress_bar(count, unit, progress and model.encoder.is_slow) as bar:
        for rows in chunks:
            part = model.for_reuse(model.encode(select_rows(inputs, rows)))
            bar.update(len(first_tensor(part)))
            if len(chunks) == 1 and isinstance(rows, slice):
                return part
            if encoded is None:
                encoded = map_tensors(lambda x: x.new_empty(count, *x.shape[1:]), part)
            for whole, piece in zip(tensors_of(encoded), tensors_of(part), strict=True):
                whole[rows if isinstance(rows, slice) else upload(rows, whole.device)] = piece
    return encoded


def encode_examples(model: Model, examples: Examples, progress: bool = False) -> Encoded:
    """This leaves the model in evaluation mode."""
    refuse_maps(model)
    inputs = model.encoder.placed(model.inputs_of(examples))
    return encode_all(for_scoring(model).eval(), inputs, progress)


def with_descriptions(
    model: Model, examples: Examples, classes: Sequence[Any], descriptions: Descriptions | None
) -> Examples:
    """The examples, and after them a row for each class, as an `EpisodeSampler` with `described` expects."""
    if descriptions is None:
        return examples
    if kind_of(examples) != TEXTS:
        raise ValueError(f"{argument('descriptions')} are texts, and the examples are {kind_of(examples)}")
    are_relations = examples[0].head is not None
    texts = descriptions_of(classes, descriptions)
    return [*examples, *(model.encoder.description_row(text, are_relations) for text in texts)]


class RowEncoder:
    """Gives the encoding of any rows. All are encoded now, unless fewer will be asked for or they would not fit.

    Ready-made features are their own encoding, so `all_rows` then holds the very tensor of `inputs`.
    """

    def __init__(self, model: Model, inputs: Batch, rows_asked_for: int, progress: bool = False) -> None:
        self.model = model
        self.inputs = inputs
        self.count = len(first_tensor(inputs))
        one_row = encode_all(model, select_rows(inputs, slice(1)))
        self.numbers_per_row = sum(x.numel() for x in tensors_of(one_row))
        self.features = first_tensor(one_row).shape[-1]
        fits = 4 * self.count * self.numbers_per_row <= _MOST_BYTES_KEPT
        is_worth_it = rows_asked_for >= self.count and fits
        if isinstance(model.encoder, VectorEncoder) and isinstance(inputs, LazyRows):
            is_worth_it = False  # it would be a second copy of a large array
        elif isinstance(model.encoder, VectorEncoder) and _share_memory(one_row, inputs):
            is_worth_it = True
        self.all_rows = encode_all(model, inputs, progress) if is_worth_it else None

    def __call__(self, rows: Tensor) -> Encoded:
        if self.all_rows is not None:
            return rows_of(self.all_rows, rows)
        inputs = rows_of(self.inputs, rows.flatten())
        return map_tensors(lambda x: x.unflatten(0, rows.shape), encode_all(self.model, inputs))


def _share_memory(encoded: Encoded, inputs: Tensor) -> bool:
    return all(x.data_ptr() == inputs.data_ptr() for x in tensors_of(encoded))


def concatenated(first: Encoded, second: Encoded) -> Encoded:
    """The rows of both. Tokens are padded with zeros to the longer sentences."""

    def padded(x: Tensor, other: Tensor) -> Tensor:
        missing = 0 if x.dim() == 1 else other.shape[1] - x.shape[1]
        return functional.pad(x, (0, 0) * (x.dim() - 2) + (0, missing)) if missing > 0 else x

    pairs = zip(tensors_of(first), tensors_of(second), strict=True)
    return with_tensors(second, [torch.cat([padded(x, y), padded(y, x)]) for x, y in pairs])
