"""Multi-level matching and aggregation networks (Ye and Ling, 2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastproto.data.vocabulary import Sentences
from fastproto.devices import upload
from fastproto.models.batches import select_rows, split_batch
from fastproto.models.encoders.cnn import EncoderSource, encoder_of
from fastproto.models.explanation import Explanation
from fastproto.models.heads.base import SUPPORT, ClassGroup
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses, shot_weights
from fastproto.models.model import Encoded, Model, Recipe, cross_entropy
from fastproto.models.networks.matching import Match, Matcher, Tokens
from fastproto.models.search.shortlist import Shortlist
from fastproto.ops.core.op import check_call
from fastproto.ops.layers.matching import matching_layers_for
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.settings.names import ABLATIONS


class MLMAN(Model):
    """A query is matched with each class token by token, so this model has no head that works on vectors.

    Dropout 0.2 acts on the embeddings and on the LSTM's input. To bound memory, the pairs of a query and a class are
    taken in chunks. Where those do not all fit, each is computed again in the backward pass instead of being stored.

    Args:
        dim: twice the hidden size, and the CNN's filters.
        cross_attention: off, the attended tokens are zeros.
        instance_attention: off, the prototype is the mean.
        inconsistency_loss: off, the loss is cross-entropy alone.
        freeze_words: whether the word vectors stay as they are in training.

    It takes the other arguments of `CNNEncoder` too.
    """

    name = "mlman"
    recipe = Recipe(50_000, 20_000, 1)
    ablations = ABLATIONS[name]
    transductive = False
    takes_groups = True
    takes_shortlist = True

    def __init__(
        self,
        vocabulary_size: EncoderSource,
        dim: int = 200,
        cross_attention: bool = True,
        instance_attention: bool = True,
        inconsistency_loss: bool = True,
        freeze_words: bool = True,
        **encoder: int,
    ) -> None:
        sizes = encoder if isinstance(vocabulary_size, nn.Module) else {"dim": dim, **encoder}
        super().__init__(
            encoder_of(vocabulary_size, **sizes),
            cross_attention=cross_attention,
            instance_attention=instance_attention,
            inconsistency_loss=inconsistency_loss,
            freeze_words=freeze_words,
        )
        hidden = (dim + 1) // 2
        self.settings.setdefault("dim", 2 * hidden)
        self.encoder.freeze_words(freeze_words)
        self.dropout = nn.Dropout(0.2)
        self.project = nn.Linear(4 * self.encoder.token_dim, hidden)
        self.lstm = nn.LSTM(hidden, hidden, bidirectional=True, batch_first=True)
        self.compare = nn.Sequential(nn.Linear(8 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self._initialise(hidden)

    @torch.no_grad()
    def _initialise(self, hidden: int) -> None:
        """Glorot's, with the LSTM's forget gates open, and a comparison that starts as a distance.

        A random comparison of [q; s] does not know that like goes with like. The inconsistency loss then draws all
        sentences to one point before cross-entropy can object, and training sits at chance.
        """
        for name, parameter in self.named_parameters():
            if name.startswith("encoder"):
                continue
            if parameter.dim() == 1:
                parameter.zero_()
            else:
                for block in parameter.chunk(4 if name.startswith("lstm") else 1):
                    nn.init.xavier_uniform_(block)
            if name.startswith("lstm.bias_ih"):
                parameter[hidden : 2 * hidden] = 1
        # ReLU(a) + ReLU(−a) = |a|, so the logit starts as −‖A (q − s)‖₁. Of the gains 1, 3 and 6, 3 learnt fastest.
        first, _, last, _ = self.compare.parameters()
        directions = nn.init.orthogonal_(first.new_empty((hidden + 1) // 2, 4 * hidden), gain=3)
        directions = torch.cat([directions, -directions])[:hidden]
        first.copy_(torch.cat([directions, -directions], 1))
        last.fill_(-1)
        self.encoder.amplify_words(4)

    def encode(self, sentences: Sentences) -> Tokens:
        """Moves each sentence's real tokens to its front, as the LSTM needs."""
        states = self.encoder.states(sentences, self.dropout)
        kept = upload(sentences.mask != 0, states.device)
        mask, order = kept.to(torch.uint8).sort(dim=-1, descending=True, stable=True)
        rows = torch.arange(mask.numel(), device=mask.device).view(mask.shape).gather(-1, order)
        states = states.flatten(0, -2).index_select(0, rows.flatten()).view_as(states)
        return Tokens(torch.where(mask.bool().unsqueeze(-1), states, 0), mask.bool())

    def vectors_in(self, encoded: Encoded) -> Tensor:
        """The mean of a sentence's token states, at unit length."""
        return nn.functional.normalize(masked_avg_pool(*encoded), dim=-1)

    def prepare_groups(self, groups: Sequence[ClassGroup], shortlist: int | None = None) -> list[PreparedClasses]:
        """With a `shortlist`, a query is matched only with that many classes, the nearest by `vectors_in`."""
        prepared: list[PreparedClasses] = []
        for support, mask in groups:
            classes: PreparedClasses = self.prepare_encoded(support, mask)
            if shortlist is not None:
                classes = Shortlist(classes, MeanPrototypes(self.vectors_in(support), mask), self.vectors_in, shortlist)
            prepared.append(classes)
        return prepared

    def as_query(self, encoded: Encoded) -> Tokens:
        return Tokens(*encoded)

    def prepare_encoded(self, support: Encoded, support_mask: Tensor | None = None) -> "_MatchedClasses":
        tokens = Tokens(*support)
        matcher = Matcher(
            self.project,
            self.lstm,
            self.compare,
            self.dropout,
            self.settings["cross_attention"],
            self.settings["instance_attention"],
            matching_layers_for(tokens.states),
        )
        return _MatchedClasses(matcher, tokens, support_mask)

    def loss(
        self, support: Sentences, query: Sentences, labels: Tensor, support_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Cross-entropy, plus the mean of ‖s_k − s‖² over all queries, classes and kept shots; and the logits."""
        classes = self.prepare_encoded(self.encode(support), support_mask)
        logits, _, spread = classes.match(self.as_query(self.encode(query)))
        loss = cross_entropy(logits, labels)
        if self.settings["inconsistency_loss"]:
            kept_count = classes.kept.unsqueeze(-3).expand_as(spread).sum()
            loss = loss + spread.sum() / kept_count.clamp(min=1)
        return loss, logits


class _MatchedClasses(PreparedClasses):
    def __init__(self, matcher: Matcher, support: Tokens, support_mask: Tensor | None) -> None:
        check_call(SUPPORT, (support.states.flatten(-2), support_mask))
        self.matcher = matcher
        self.count = support.mask.shape[-3]
        self.kept = support.mask.new_ones(support.mask.shape[-3:-1]) if support_mask is None else support_mask.bool()
        self.numbers_per_pair = max(1, 2 * support.mask.shape[-2])
        mask = support.mask & self.kept.unsqueeze(-1)
        self.support = Tokens(torch.where(mask.unsqueeze(-1), support.states, 0), mask)

    def match(self, query: Tokens) -> Match:
        if query.mask.dim() < 2:
            raise ValueError(f"query must be sentences of shape (..., Q, T), got {tuple(query.mask.shape)}")
        match = self.matcher(query, self.support, self.kept)
        logits = match.logits.to(torch.promote_types(match.logits.dtype, torch.float32))
        return match._replace(logits=torch.where(self.kept.any(-1).unsqueeze(-2), logits, -math.inf))

    def __call__(self, query: Tokens) -> Tensor:
        return self.match(query).logits

    def attention(self, query: Tokens) -> Tensor:
        return self.match(query).weights

    def explain(self, query: Tokens) -> Explanation:
        match = self.match(query)
        instance = match.weights if self.matcher.instance_attention else None
        cross = self._cross_attention(query) if self.matcher.cross_attention else None
        return Explanation(match.logits, instance=instance, cross=cross)

    def _cross_attention(self, query: Tokens) -> Tensor:
        """The matrix that matching never stores, (..., Q, N, T, K, T)."""
        logits = torch.einsum("...qad,...nkbd->...qnakb", query.states, self.support.states)
        is_token = self.support.mask.flatten(-2)[..., None, :, None, :]
        weights = shot_weights(logits.flatten(-2), is_token) * query.mask[..., None, :, None]
        return weights.unflatten(-1, logits.shape[-2:])

    def select(self, classes: Tensor) -> "_MatchedClasses":
        return _MatchedClasses(self.matcher, select_rows(self.support, classes), self.kept[classes])

    def split(self, query: Tokens, size: int) -> list[Tokens]:
        return split_batch(query, size, query.mask.dim() - 2)
