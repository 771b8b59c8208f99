"""Proto-HATT's feature-level attention: how much each feature counts in the distance to a class."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.models.checks import check_positive
from fastproto.ops.feature_scores import feature_scores
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.op import runs_cpp

_ELEMENTS_AT_ONCE = 1 << 23  # of the widest layer


class FeatureAttention(nn.Module):
    """Three convolutions down the K × D matrix of a class's shots. Their weights fix K."""

    def __init__(self, shots: int) -> None:
        super().__init__()
        check_positive(shots=shots)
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

        A class's shots are taken in groups of `shots`, going round again to fill the last, and the groups' scores
        are averaged.
        """
        K, D = support.shape[-2:]
        if support.numel() == 0:
            return support.sum(-2)
        if mask is None and self.shots == K:
            return self._of_groups(support)
        if mask is None:
            mask = support.new_ones(K, dtype=torch.bool)
        mask, groups = mask.expand(support.shape[:-1]), -(-K // self.shots)
        count, slots = mask.sum(-1, keepdim=True), torch.arange(groups * self.shots, device=mask.device)
        order = (~mask).to(torch.uint8).argsort(dim=-1, stable=True).gather(-1, slots % count.clamp(min=1))
        filled = support.gather(-2, order.unsqueeze(-1).expand(*order.shape, D))
        return masked_avg_pool(self._of_groups(filled.unflatten(-2, (groups, -1))), slots[:: self.shots] < count)

    def _of_groups(self, groups: Tensor) -> Tensor:
        if not runs_cpp(groups):
            return self._in_chunks(groups)
        return feature_scores(groups, self.conv1, self.conv2, self.conv_final, self.dropout)

    def _in_chunks(self, groups: Tensor) -> Tensor:
        K, D = groups.shape[-2:]
        flat = groups.reshape(-1, K, D)
        size = max(1, chunk_size(_ELEMENTS_AT_ONCE, groups.device) // (64 * K * D))
        if len(flat) <= size:
            scores = self._scores(flat)
        elif torch.is_grad_enabled():  # without recomputation, autograd would keep every chunk's layers
            scores = torch.cat([checkpoint(self._scores, part, use_reentrant=False) for part in flat.split(size)])
        else:
            scores = torch.cat([self._scores(part) for part in flat.split(size)])
        return scores.reshape(*groups.shape[:-2], D)

    def _scores(self, groups: Tensor) -> Tensor:
        hidden = self.conv1(groups.unsqueeze(1)).contiguous(memory_format=torch.channels_last).relu()
        # With an even K the map grows to K + 2 rows, of which the last layer reads the first K.
        hidden = self.conv2(hidden)[:, :, : self.shots].relu()
        return self.conv_final(self.dropout(hidden)).relu().flatten(1)
