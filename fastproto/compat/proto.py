"""Proto and Proto-HATT as in thunlp/HATT-Proto. Both ignore the mask, and so pool over padding."""

from torch import Tensor, nn

from fastproto.compat.common import Batch, Embedding, LossAndAccuracy, Shapes, count_episodes
from fastproto.models.heads.feature_attention import FeatureAttention
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.conv_max_pool import conv_max_pool
from fastproto.ops.instance_scores import instance_scores
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.weighted_sqdist import weighted_sqdist


class SentenceEncoder(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.embedding = Embedding(shapes, "sentence_encoder.embedding")
        self.dim = shapes["sentence_encoder.encoder.conv.weight"][0]
        self.encoder = nn.ModuleDict({"conv": nn.Conv1d(self.embedding.dim, self.dim, 3, padding=1)})
        if unused := shapes.get("sentence_encoder.encoder.mask_embedding.weight"):
            self.encoder["mask_embedding"] = nn.Embedding(unused[0], unused[1]).requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        return conv_max_pool(self.embedding(batch), *self.encoder["conv"].parameters())

    def episodes(self, support: Batch, query: Batch, N: int, K: int, Q: int) -> tuple[Tensor, Tensor]:
        """(B, N, K, D) and (B, N · Q, D)."""
        B = count_episodes(support, query, N, K, Q)
        return self(support).unflatten(0, (B, N, K)), self(query).unflatten(0, (B, N * Q))


class PublishedProto(LossAndAccuracy, nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.sentence_encoder = SentenceEncoder(shapes)
        if "fc.weight" in shapes:  # unused
            self.fc = nn.Linear(self.sentence_encoder.dim, self.sentence_encoder.dim)

    def forward(self, support: Batch, query: Batch, N: int, K: int, Q: int) -> tuple[Tensor, Tensor]:
        """The logits (B, N · Q, N), and the predictions (B · N · Q)."""
        shots, queries = self.sentence_encoder.episodes(support, query, N, K, Q)
        logits = -weighted_sqdist(queries, masked_avg_pool(shots))
        return logits, logits.argmax(-1).flatten()


class PublishedHATT(LossAndAccuracy, FeatureAttention):
    """It inherits the three convolutions, since the authors' names for them have no prefix."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(shapes["conv1.weight"][2])
        self.sentence_encoder = SentenceEncoder(shapes)
        self.fc = nn.Linear(self.sentence_encoder.dim, self.sentence_encoder.dim)

    def forward(self, support: Batch, query: Batch, N: int, K: int, Q: int) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The logits (B, N · Q, N), and the predictions (B · N · Q)."""
        shots, queries = self.sentence_encoder.episodes(support, query, N, K, Q)
        attention = instance_scores(self.fc(queries), self.fc(shots))
        logits = -attended_sqdist(queries, shots, attention, super().forward(shots))
        return logits, logits.argmax(-1).flatten()
