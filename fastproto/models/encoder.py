"""The papers' sentence encoder: word and position embeddings, a convolution, and a maximum over tokens."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.models.base_encoder import Encoder
from fastproto.models.checks import check_positive
from fastproto.models.prepared import rows_of
from fastproto.ops.conv_max_pool import conv_max_pool

if TYPE_CHECKING:
    from fastproto.data import Sentences


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """conv1d with zero padding on (..., T, E), as one matrix product, which leaves each token's features dense."""
    window, T = weight.shape[-1], x.shape[-2]
    padded = functional.pad(x, (0, 0, window // 2, window // 2))
    windows = torch.cat([padded[..., i : i + T, :] for i in range(window)], -1)
    return functional.linear(windows, weight.transpose(1, 2).flatten(1), bias)


def encoder_of(vocabulary_size: int | Encoder, **sizes: int) -> Encoder:
    """A model's first argument is an encoder, or the vocabulary size of a new `CNNEncoder`."""
    if not isinstance(vocabulary_size, Encoder):
        return CNNEncoder(vocabulary_size, **sizes)
    if sizes:
        raise ValueError(f"{', '.join(sizes)} would size a new CNN, and the encoder is already built")
    return vocabulary_size


class CNNEncoder(Encoder):
    """`Sentences` (..., T) → vectors (..., dim).

    Args:
        vocabulary_size: the number of word ids.
        word_dim: the size of a word vector.
        position_dim: the size of each of the two position embeddings; 0 for plain text.
        dim: the number of filters.
        max_length: the length that sentences are cut to. Tokens further than this from an entity share a position.
    """

    kind = "cnn"

    def __init__(
        self, vocabulary_size: int, word_dim: int = 50, position_dim: int = 5, dim: int = 230, max_length: int = 40
    ) -> None:
        super().__init__()
        check_positive(vocabulary_size=vocabulary_size, word_dim=word_dim, dim=dim, max_length=max_length)
        self.word_dim, self.position_dim, self.dim, self.max_length = word_dim, position_dim, dim, max_length
        self.token_dim = dim
        self.words = nn.Embedding(vocabulary_size, word_dim)
        nn.init.normal_(self.words.weight, std=word_dim**-0.5)  # about unit length, like loaded vectors
        self.positions = nn.ModuleList(
            nn.Embedding(2 * max_length, position_dim) for _ in range(2 * bool(position_dim))
        )
        self.conv = nn.Conv1d(word_dim + 2 * position_dim, dim, 3, padding=1)

    @property
    def settings(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in ("word_dim", "position_dim", "dim", "max_length")}
        return {"vocabulary_size": self.words.num_embeddings, **sizes}

    @torch.no_grad()
    def amplify_words(self, gain: float) -> None:
        """Initialises for a model that averages over tokens: positions no larger than words, and stronger filters.

        An average of default-sized states hardly differs between sentences, and the gradient of a distance vanishes
        with the distance, so training can sit at chance.
        """
        for table in self.positions.parameters():
            table.mul_(self.word_dim**-0.5)
        self.conv.weight.mul_(gain)

    def embed(self, sentences: "Sentences") -> Tensor:
        """(..., T, E), zero on padding: a convolution then reads past a sentence's end as it does past the tensor's."""
        embedded = self.look_up(sentences)
        return torch.where(sentences.mask.bool().unsqueeze(-1), embedded, 0)

    def look_up(self, sentences: "Sentences") -> Tensor:
        """`embed` without the zeroing, for an op that takes the mask."""
        words, mask, *entities = sentences
        if mask.is_floating_point() or mask.shape != words.shape:
            raise ValueError(
                f"sentences.mask must be bool or integer {tuple(words.shape)}, got {mask.dtype} {tuple(mask.shape)}"
            )
        parts = [self.words(words * mask.bool())]
        for table, start in zip(self.positions, entities, strict=False):
            if start is None:
                raise ValueError(
                    "this model was built for sentences with a head and a tail entity, and these have none"
                )
            parts.append(self._distances(cast(Tensor, table.weight), start, words.shape[-1]))
        return torch.cat(parts, -1)

    def _distances(self, table: Tensor, start: Tensor, T: int) -> Tensor:
        """Row clamp(t − start + max_length) for each token t. A sentence's rows are one run of the table, once its
        end rows are repeated, and copying runs is several times faster than looking up rows this short."""
        reach, size = self.max_length, self.position_dim
        longer = table[torch.arange(-T, T + 2 * reach, device=table.device).clamp(0, 2 * reach - 1)]
        runs = longer.flatten().unfold(0, T * size, size)
        return rows_of(runs, (T + reach - start).clamp(0, T + 2 * reach)).unflatten(-1, (T, size))

    def convolve(self, embedded: Tensor) -> Tensor:
        """The token states before ReLU, (..., T, dim)."""
        return convolve(embedded, self.conv.weight, self.conv.bias)

    def states(self, sentences: "Sentences", dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Before ReLU; the dropout acts on the embeddings."""
        embedded = self.embed(sentences)
        return self.convolve(embedded if dropout is None else dropout(embedded))

    def forward(self, sentences: "Sentences") -> Tensor:
        embedded, weight = self.look_up(sentences), self.conv.weight
        if embedded.is_cuda and torch.is_autocast_enabled("cuda"):  # as autocast treats nn.Conv1d; an op ignores it
            dtype = torch.get_autocast_dtype("cuda")
            embedded, weight = embedded.to(dtype), weight.to(dtype)
            return conv_max_pool(embedded, weight, cast(Tensor, self.conv.bias).to(dtype), sentences.mask)
        return conv_max_pool(embedded, weight, self.conv.bias, sentences.mask)
