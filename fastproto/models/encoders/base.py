"""What every encoder offers."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastproto.arguments import argument
from fastproto.data.examples import TEXTS, VECTORS, Example, Examples, kind_of
from fastproto.data.lazy_rows import LazyRows
from fastproto.data.tokenizer import example_of
from fastproto.data.vocabulary import Vocabulary
from fastproto.devices import chunk_size, upload
from fastproto.models.batches import Batch, first_tensor, map_tensors, tensors_of
from fastproto.ops.layers.word_attention import attend_to_states

TOKENS_AT_ONCE = 1 << 14  # when many examples are encoded on a CPU

ENCODERS: dict[str, type["Encoder"]] = {}  # by `kind`; those that a checkpoint can build


def no_maps(reason: str) -> ValueError:
    return ValueError(
        f"this head takes feature maps, and {reason}; give it features of shape (rows, T, D), images, or an encoder "
        "that makes such maps"
    )


class Encoder(nn.Module):
    """Turns texts into vectors. A subclass needs `tokenize` and `forward`, and all else has a default.

    Set `dim`, the size of the vectors, if a head is to be sized by it. A subclass that also has a `kind` and `settings`
    of its own is built again when a checkpoint is loaded, as `cls(**settings)`.
    """

    kind: ClassVar[str] = "custom"
    reads_vectors: ClassVar[bool] = False  # whether its examples are ready-made vectors or images, instead of texts
    reads: ClassVar[tuple[str, ...]] = ()  # the kinds of example that it takes; by default texts, or else vectors
    takes_leading_dimensions: ClassVar[bool] = False  # whether `forward` takes any number of them, and not just one
    is_slow: ClassVar[bool] = False  # whether encoding a data set deserves a progress bar
    reads_names: ClassVar[bool] = False  # whether it knows what the name of a class means without being trained on it
    example_dims = 1  # how many of the last dimensions of its inputs belong to one example
    dim: int
    token_dim: int  # the size of a token's state, for an encoder that has `states`
    vocabulary: Vocabulary | None
    anchor: Tensor

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            ENCODERS[cls.kind] = cls

    def __init__(self) -> None:
        super().__init__()
        # It follows `to`, and so tells the device of an encoder that has no parameter.
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)

    def tokenize(self, examples: Examples) -> Batch:
        """M examples → a tensor (M, T), or a named tuple or dict of tensors with M rows, of which the first is (M, T).

        An `Example` has its `tokens`, and gives its text by `as_text()`. T may differ from call to call, and `forward`
        must then read further zeros at the end of a row as padding.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method tokenize(examples)")

    def forward(self, batch: Batch) -> Tensor:
        """Some rows of what `tokenize` gave → their vectors, (rows, dim)."""
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(batch)")

    def states(self, sentences: Batch, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`Sentences` (..., T) → a state for each token, (..., T, token_dim). Word attention and MLMAN need it."""
        raise NotImplementedError(f"{type(self).__name__} has no token states")

    # What checkpoints and reports say of it.

    @property
    def settings(self) -> dict[str, Any]:
        """`type(encoder)(**encoder.settings)` builds another of the same shape."""
        return {}

    def recognise(self, stored: dict[str, Any]) -> None:
        """Is given stored settings before they are compared with its own, and takes over those that mean the same."""

    @property
    def display_name(self) -> str:
        return self.kind if ENCODERS.get(self.kind) is type(self) else type(self).__name__

    @property
    def input_features(self) -> int | None:
        """The size of the ready-made vectors that it takes, if that is known."""
        return None

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """A checkpoint stores an encoder's attribute `vocabulary` if it is a `Vocabulary`, and gives it back here."""
        if isinstance(getattr(self, "vocabulary", None), Vocabulary):
            self.vocabulary = vocabulary

    def unknown_share(self, batch: Batch) -> float:
        """The share of the batch's tokens that the encoder does not know."""
        return 0.0

    # How it is run.

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), self.anchor).device

    def inputs_of(self, examples: Examples) -> Batch:
        """`tokenize`, with checks of the examples and of the result."""
        self.check_kind(examples)
        batch = self.tokenize(examples)
        parts = tensors_of(batch)
        has_rows = all(isinstance(x, Tensor) and x.shape[:1] == (len(examples),) for x in parts)
        if not has_rows or parts[0].dim() != 1 + self.example_dims:
            raise ValueError(
                f"{type(self).__name__}.tokenize must give a tensor (M, T) for M = {len(examples)} examples, or a "
                "named tuple or dict of tensors with M rows, of which the first is (M, T)"
            )
        return batch

    def check_kind(self, examples: Examples) -> None:
        kinds = self.reads or (VECTORS if self.reads_vectors else TEXTS,)
        if kind_of(examples) not in kinds:
            raise ValueError(f"the model takes {' or '.join(kinds)}, and these are {kind_of(examples)}")

    def stored_inputs(self, examples: Examples, for_maps: bool) -> Batch:
        """`inputs_of` for a whole data set, which may stay `LazyRows`. With `for_maps`, they are for `maps_of`."""
        return self.inputs_of(examples)

    def maps_of(self, batch: Batch) -> Tensor:
        """A feature map (..., T, D) for each example, for a head that takes maps."""
        raise no_maps(f"the encoder {self.display_name} gives one vector for each example")

    def description_row(self, text: str, among_relations: bool) -> Example:
        """A class's description as an example. Among relations, its first and last token stand in for the entities."""
        example = example_of(text)
        if not among_relations or example.head is not None:
            return example
        count = len(example.tokens)
        return dataclasses.replace(example, head=(0, 1), tail=(count - 1, count))

    def as_read(self, example: Example) -> Example:
        """The example with the tokens that the encoder reads, to show beside their weights."""
        return example

    def token_counts(self, texts: Sequence[str]) -> list[int]:
        """How many tokens each of some short texts takes, with those that the encoder adds to every text."""
        return [len(example_of(text).tokens) if text.strip() else 0 for text in texts]

    def vectors_of(self, batch: Batch) -> Tensor:
        """`forward`, for a batch (..., T) with any leading dimensions."""
        if self.takes_leading_dimensions:
            return self(batch)
        vectors, leading = self._of_rows(batch)
        if vectors.dim() != 2:
            raise ValueError(f"the encoder must give a vector for each row, (rows, D); got {tuple(vectors.shape)}")
        return vectors.unflatten(0, leading)

    def _of_rows(self, batch: Batch) -> tuple[Tensor, torch.Size]:
        """`forward` of the batch with its leading dimensions made one, and what those were."""
        leading = first_tensor(batch).shape[: -self.example_dims]
        return self(map_tensors(lambda x: x.flatten(0, len(leading) - 1), batch)), leading

    def placed(self, batch: Batch) -> Batch:
        """The batch on the device where `forward` wants it. This does not wait for a GPU."""
        device = self.device
        if isinstance(batch, LazyRows):
            return batch.to(device)
        return map_tensors(lambda x: upload(x, device), batch)

    @property
    def joins_batches(self) -> bool:
        """Whether the support and the queries are better encoded in one call, which halves the host's work."""
        return False

    def chunks(self, batch: Batch) -> Sequence[Tensor | slice]:
        """The rows to encode together, when all of a large batch is to be encoded."""
        count, T = len(first_tensor(batch)), first_tensor(batch).shape[1:].numel()
        size = max(1, chunk_size(TOKENS_AT_ONCE, self.device) // max(T, 1))
        return [slice(start, start + size) for start in range(0, count, size)]

    def remembering(self) -> AbstractContextManager[None]:
        """The caller promises not to change the weights inside, so a slow encoder may keep its vectors."""
        return nullcontext()

    def set_precision(self, precision: str) -> None:
        if precision != "float32":
            raise ValueError(
                f"{argument('precision')} must be float32 unless the encoder is a pretrained one; got {precision!r}"
            )

    # What training asks of it.

    def adapt(self, examples: Examples) -> None:
        """Is given the training examples before they are tokenized, and may learn a vocabulary from them."""

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """Those that `train` tunes gently by AdamW, instead of learning them by SGD."""
        return []

    @property
    def logit_scale(self) -> float:
        """What the training loss multiplies a head's unscaled logits by."""
        return 1.0

    def word_table(self) -> nn.Embedding | None:
        """A table of which a step reads only the rows `batch.words`, so that training can skip the others."""
        return None

    # What the published models ask of it.

    @property
    def embedding_dim(self) -> int:
        """The size that scales context attention."""
        return self.dim

    def finish(self, pooled: Tensor) -> Tensor:
        """What this encoder does to a vector after pooling."""
        return pooled

    def attend_to_words(self, sentences: Batch, word_scores: nn.Sequential) -> tuple[Tensor, Tensor]:
        """Each sentence's token states pooled by attention, and their maximum."""
        states = self.attended_states(sentences)
        pooled, maxima = attend_to_states(states, word_scores, upload(sentences.mask, states.device))
        return self.finish(pooled), self.finish(maxima)

    def attended_states(self, sentences: Batch) -> Tensor:
        """The token states that `attend_to_words` weighs."""
        return self.states(sentences)

    def amplify_words(self, gain: float) -> None:
        """Initialises for a model that averages over tokens."""

    def freeze_words(self, frozen: bool) -> None:
        """Keeps the word vectors as they are in training, or lets them learn."""


class EncoderWithoutTokens(Encoder):
    """An encoder of ready-made vectors or of images."""

    reads_vectors = True

    @property
    def token_dim(self) -> int:  # type: ignore[override]
        raise ValueError("MLMAN and word attention need tokens, and only texts have them")

    def as_read(self, example: Any) -> Example:
        return Example((example.as_text() or "(a vector)",), example.label)
