"""A bidirectional LSTM over padded sentences, in one call that cuDNN can take whole.

A packed sequence would need the lengths on the host, and so would wait for the GPU. Here the padding gets further input
features, whose weights shut the input gates. The reverse direction then keeps a state of exactly zero until it reaches
a sentence's last real token.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_SHUT = -1000.0  # its sigmoid is 0 in every dtype
_ALIGNMENT = 8  # tensor cores want rows of a multiple of this many numbers


def padded_lstm(lstm: nn.LSTM, x: Tensor, mask: Tensor) -> Tensor:
    """(B, T, E) and a bool mask (B, T) with the real tokens first → (B, T, 2 · hidden), meaningless on padding."""
    extra = _ALIGNMENT - lstm.input_size % _ALIGNMENT
    padding = ~mask.unsqueeze(-1)
    marked = torch.cat([x.masked_fill(padding, 0), padding.to(x.dtype).expand(-1, -1, extra)], -1)
    start = x.new_zeros(2, len(x), lstm.hidden_size)
    keeps_history = lstm.training or torch.is_grad_enabled()  # cuDNN has no backward without it
    return torch.lstm(marked, (start, start), _weights(lstm, extra), True, 1, 0.0, keeps_history, True, True)[0]


def _weights(lstm: nn.LSTM, extra: int) -> list[Tensor]:
    """In the order of `all_weights`. They are views of one buffer in cuDNN's order, which has the biases last."""
    matrices = []
    biases = []
    for direction in ("l0", "l0_reverse"):
        of_inputs = getattr(lstm, f"weight_ih_{direction}")
        of_padding = functional.pad(
            of_inputs.new_full((lstm.hidden_size, extra), _SHUT), (0, 0, 0, 3 * lstm.hidden_size)
        )
        matrices += [torch.cat([of_inputs, of_padding], 1), getattr(lstm, f"weight_hh_{direction}")]
        biases += [getattr(lstm, f"bias_ih_{direction}"), getattr(lstm, f"bias_hh_{direction}")]
    parts = matrices + biases
    buffer = torch.cat([part.flatten() for part in parts])
    pieces = buffer.split([part.numel() for part in parts])
    views = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
    return [*views[0:2], *views[4:6], *views[2:4], *views[6:8]]
