"""The papers' sentence encoder: word and position embeddings, a convolution, and a maximum over tokens."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from fastproto.arguments import check_at_least
from fastproto.data.examples import Example, Examples
from fastproto.data.vocabulary import Sentences, Vocabulary, unknown_share
from fastproto.models.batches import gather_rows
from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.cuts import note_cuts
from fastproto.models.encoders.vectors import as_encoder
from fastproto.ops.conv_max_pool import conv_max_pool
from fastproto.ops.layers.convolve import convolve
from fastproto.ops.layers.word_attention import word_attention

# The first argument of a published model: an encoder, or the vocabulary of a new `CNNEncoder`, or only its size.
EncoderSource = nn.Module | Vocabulary | int


def encoder_of(source: EncoderSource, **sizes: int) -> Encoder:
    if not isinstance(source, nn.Module):
        return CNNEncoder(source, **sizes)
    if sizes:
        raise ValueError(f"{', '.join(sizes)} would size a new CNN, and the encoder is already built")
    return as_encoder(source)


class CNNEncoder(Encoder):
    """`Sentences` (..., T) → vectors (..., dim).

    A position is the distance to an entity's first token. Padding reads as zeros, and is left out of the maximum.

    Args:
        vocabulary_size: a `Vocabulary`, or the number of word ids. With a number it cannot tokenize until `train` or a
            `Checkpoint` gives it a vocabulary.
        word_dim: the size of a word vector.
        position_dim: the size of each of the two position embeddings; 0 for plain text.
        dim: the number of filters.
        max_length: the length that sentences are cut to. Tokens further than this from an entity share a position.
    """

    kind = "cnn"
    takes_leading_dimensions = True
    vocabulary: Vocabulary | None = None

    def __init__(
        self,
        vocabulary_size: Vocabulary | int,
        word_dim: int = 50,
        position_dim: int = 5,
        dim: int = 230,
        max_length: int = 40,
    ) -> None:
        super().__init__()
        if isinstance(vocabulary_size, Vocabulary):
            self.vocabulary = vocabulary_size
            vocabulary_size = len(vocabulary_size)
        check_at_least(1, vocabulary_size=vocabulary_size, word_dim=word_dim, dim=dim, max_length=max_length)
        self.word_dim = word_dim
        self.position_dim = position_dim
        self.dim = self.token_dim = dim
        self.max_length = max_length
        self.words = nn.Embedding(vocabulary_size, word_dim)
        nn.init.normal_(self.words.weight, std=word_dim**-0.5)  # about unit length, like loaded vectors
        entities = ["head", "tail"] if position_dim else []
        self.positions = nn.ModuleList(nn.Embedding(2 * max_length, position_dim) for _ in entities)
        self.conv = nn.Conv1d(word_dim + 2 * position_dim, dim, 3, padding=1)

    @property
    def settings(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in ("word_dim", "position_dim", "dim", "max_length")}
        return {"vocabulary_size": self.words.num_embeddings, **sizes}

    @property
    def embedding_dim(self) -> int:
        return self.word_dim

    @property
    def joins_batches(self) -> bool:
        return type(self) is CNNEncoder and not self.conv.weight.is_cpu  # in a subclass, rows may affect each other

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """An empty one stands for none, unless the table has only the unknown word."""
        if len(vocabulary) > self.words.num_embeddings:
            raise ValueError(f"the vocabulary has {len(vocabulary)} ids, and the CNN only {self.words.num_embeddings}")
        if vocabulary.words or self.words.num_embeddings == 1:
            self.vocabulary = vocabulary

    def adapt(self, examples: Examples) -> None:
        """Without a vocabulary it takes that of the examples, if it was built with exactly that size."""
        if self.vocabulary is None:
            vocabulary = Vocabulary.from_examples(examples)
            if len(vocabulary) == self.words.num_embeddings:
                self.vocabulary = vocabulary

    def tokenize(self, examples: Examples) -> Sentences:
        if self.vocabulary is None:
            raise ValueError(
                f"the CNN has {self.words.num_embeddings} word ids and no vocabulary; build it with the Vocabulary in "
                "place of its size, as in ProtoNet(Vocabulary.from_examples(examples))"
            )
        limit = self.max_length
        cut = [i for i, example in enumerate(examples) if len(example.tokens[: limit + 1]) > limit]
        note_cuts(cut, len(examples), limit)
        return self.vocabulary.encode(examples, limit)

    def as_read(self, example: Example) -> Example:
        return example.cut(self.max_length)

    def unknown_share(self, batch: Sentences) -> float:
        return unknown_share(batch)

    def word_table(self) -> nn.Embedding | None:
        return self.words if type(self) is CNNEncoder else None  # a subclass may read other rows

    def freeze_words(self, frozen: bool) -> None:
        self.words.requires_grad_(not frozen)

    @torch.no_grad()
    def amplify_words(self, gain: float) -> None:
        """Initialises for a model that averages over tokens: positions no larger than words, and stronger filters.

        An average of default-sized states hardly differs between sentences, and the gradient of a distance vanishes
        with the distance, so training can sit at chance.
        """
        for table in self.positions.parameters():
            table.mul_(self.word_dim**-0.5)
        self.conv.weight.mul_(gain)

    def embed(self, sentences: Sentences) -> Tensor:
        """(..., T, E), zero on padding: a convolution then reads past a sentence's end as it does past the tensor's."""
        embedded = self.look_up(sentences)
        return torch.where(sentences.mask.bool().unsqueeze(-1), embedded, 0)

    def look_up(self, sentences: Sentences) -> Tensor:
        """`embed` without the zeroing, for an op that takes the mask."""
        words, mask, *entity_starts = sentences
        if mask.is_floating_point() or mask.shape != words.shape:
            raise ValueError(
                f"sentences.mask must be bool or integer {tuple(words.shape)}, got {mask.dtype} {tuple(mask.shape)}"
            )
        ids = words * mask.bool()
        needs_dense_gradient = self.words.sparse and torch.compiler.is_compiling()  # Inductor has no sparse tensors
        parts = [nn.functional.embedding(ids, self.words.weight) if needs_dense_gradient else self.words(ids)]
        for table, start in zip(self.positions, entity_starts, strict=False):
            if start is None:
                raise ValueError(
                    "this model was built for sentences with a head and a tail entity, and these have none; "
                    "position_dim=0 builds one for plain text"
                )
            parts.append(self._embed_distances(cast(Tensor, table.weight), start, words.shape[-1]))
        return torch.cat(parts, -1)

    def _embed_distances(self, table: Tensor, start: Tensor, T: int) -> Tensor:
        """Row clamp(t − start + max_length) of the table, for each token t.

        Once the table's first and last rows are repeated, a sentence's rows are consecutive. On a CPU, copying them as
        one run is several times faster than looking up rows this short. Elsewhere a lookup takes fewer launches.
        """
        reach = self.max_length
        if not table.is_cpu:
            rows = torch.arange(reach, reach + T, device=table.device) - start.unsqueeze(-1)
            return nn.functional.embedding(rows.clamp(0, 2 * reach - 1), table)
        size = self.position_dim
        extended = table[torch.arange(-T, T + 2 * reach, device=table.device).clamp(0, 2 * reach - 1)]
        runs = extended.flatten().unfold(0, T * size, size)
        return gather_rows(runs, (T + reach - start).clamp(0, T + 2 * reach)).unflatten(-1, (T, size))

    def convolve(self, embedded: Tensor) -> Tensor:
        """The token states before ReLU, (..., T, dim)."""
        return convolve(embedded, self.conv.weight, self.conv.bias)

    def states(self, sentences: Sentences, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The states are taken before ReLU, and the dropout acts on the embeddings."""
        embedded = self.embed(sentences)
        return self.convolve(embedded if dropout is None else dropout(embedded))

    def attended_states(self, sentences: Sentences) -> Tensor:
        return self.states(sentences).relu()

    def attend_to_words(self, sentences: Sentences, word_scores: nn.Sequential) -> tuple[Tensor, Tensor]:
        """Over the states after ReLU."""
        return word_attention(self.look_up(sentences), self.conv, word_scores, sentences.mask)

    def forward(self, sentences: Sentences) -> Tensor:
        embedded = self.look_up(sentences)
        weight = self.conv.weight
        bias = cast(Tensor, self.conv.bias)
        if embedded.is_cuda and torch.is_autocast_enabled("cuda"):  # as autocast treats nn.Conv1d; an op ignores it
            dtype = torch.get_autocast_dtype("cuda")
            return conv_max_pool(embedded.to(dtype), weight.to(dtype), bias.to(dtype), sentences.mask)
        return conv_max_pool(embedded, weight, bias, sentences.mask)
