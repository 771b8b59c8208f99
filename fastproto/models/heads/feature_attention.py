"""Proto-HATT's feature-level attention: how much each feature counts in the distance to a class."""

import torch
from torch import Tensor, nn

from fastproto.arguments import check_at_least
from fastproto.ops.layers.feature_scores import feature_scores
from fastproto.ops.masked_pool import masked_avg_pool


class FeatureAttention(nn.Module):
    """Three convolutions down the K × D matrix of a class's shots. Their weights fix K."""

    def __init__(self, shots: int) -> None:
        super().__init__()
        check_at_least(1, shots=shots)
        self.shots = shots
        self.conv1 = nn.Conv2d(1, 32, (shots, 1), padding=(shots // 2, 0))
        self.conv2 = nn.Conv2d(32, 64, (shots, 1), padding=(shots // 2, 0))
        self.dropout = nn.Dropout(0.5)
        self.conv_final = nn.Conv2d(64, 1, (shots, 1), stride=(shots, 1))
        # The scores start near 1. With PyTorch's default they are often all 0, and then no gradient flows.
        with torch.no_grad():
            self.conv_final.weight.mul_(0.1)
            nn.init.ones_(self.conv_final.bias)  # type: ignore[arg-type]

    def forward(self, support: Tensor, mask: Tensor | None = None) -> Tensor:
        """(..., N, any K, D), bool (..., N, K) → non-negative scores (..., N, D).

        A class's shots are taken in groups of `shots`, and its first ones are repeated to fill the last group. The
        groups' scores are averaged.
        """
        K, D = support.shape[-2:]
        if support.numel() == 0:
            return support.sum(-2)
        if mask is None and self.shots == K:
            return self._scores_of_groups(support)
        mask = (support.new_ones(K, dtype=torch.bool) if mask is None else mask).expand(support.shape[:-1])
        group_count = -(-K // self.shots)
        slots = torch.arange(group_count * self.shots, device=mask.device)
        shot_count = mask.sum(-1, keepdim=True)
        kept_first = (~mask).to(torch.uint8).argsort(dim=-1, stable=True)
        shot_of_slot = kept_first.gather(-1, slots % shot_count.clamp(min=1))
        filled = support.gather(-2, shot_of_slot.unsqueeze(-1).expand(*shot_of_slot.shape, D))
        scores = self._scores_of_groups(filled.unflatten(-2, (group_count, -1)))
        has_new_shot = slots[:: self.shots] < shot_count
        return masked_avg_pool(scores, has_new_shot)

    def _scores_of_groups(self, groups: Tensor) -> Tensor:
        return feature_scores(groups, self.conv1, self.conv2, self.conv_final, self.dropout)
