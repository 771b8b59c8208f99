"""Runs a `SentenceTransformer` in two halves, so that token ids can be kept and batches made of texts of one length.

Both halves are the library's own: `preprocess`, and the model's `forward`.
"""

import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fastproto.devices import upload

_PROBES = ["a text", "Another text, which is Longer than the first."]
_IDENTIFYING_TEXT = "The Café is open, and a text tells of it."  # stored fingerprints depend on it
_TOKENS_AT_ONCE = 1 << 17  # that the tokenizer is asked for, padding included
_LIMIT_IF_NONE = 8192
_NO_LIMIT = 1 << 20  # tokenizers state a huge number where they have none

# A call of a fast tokenizer first stores its truncation in the tokenizer, where another thread could change it.
_tokenizer_lock = threading.RLock()


class Pipeline:
    """Unless `whole`, it pools over any prompt and does not shorten the vectors.

    Attributes:
        has_halves: whether token ids and a mask are all that the model needs. If not, only `encode` can be used.
    """

    def __init__(self, network: Any, whole: bool = True) -> None:
        self.network = network
        self.tokenizer = cast(Any, getattr(network, "tokenizer", None))
        if hasattr(self.tokenizer, "pad_token") and self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(0)  # it is always masked
        self.prompt = network.prompts.get(network.default_prompt_name) or None
        self.kept_features = network.truncate_dim if whole else None
        features = self._preprocess(_PROBES)
        self.has_halves = {"input_ids", "attention_mask"} <= features.keys()
        self.constants = {name: value for name, value in features.items() if not isinstance(value, Tensor)}
        if not whole:
            self.constants.pop("prompt_length", None)

    @property
    def token_limit(self) -> int:
        """RoBERTa and its kin number their positions from after the padding token, so have fewer than they state."""
        limits = [self.network.max_seq_length or _NO_LIMIT]
        for name, module in self.network.named_modules():
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                limits.append(module.num_embeddings - module.padding_idx - 1)
        return int(min(limits)) if min(limits) < _NO_LIMIT else _LIMIT_IF_NONE

    def _preprocess(self, texts: Sequence[str], **options: Any) -> dict[str, Any]:
        with _tokenizer_lock:
            return dict(self.network.preprocess(list(texts), prompt=self.prompt, **options))

    def ids(self, texts: Sequence[str], limit: int) -> list[np.ndarray]:
        """At most `limit` for each text, with the prompt and the special tokens."""
        options = {"processing_kwargs": {"text": {"max_length": limit, "truncation": True}}}
        size = max(1, _TOKENS_AT_ONCE // limit)
        rows = []
        for start in range(0, len(texts), size):
            features = self._preprocess(texts[start : start + size], **options)
            masks = features["attention_mask"].numpy() != 0
            rows += [row[mask] for row, mask in zip(features["input_ids"].numpy(), masks, strict=True)]
        return rows

    def run(self, ids: Tensor, lengths: Tensor, device: torch.device) -> dict[str, Tensor]:
        """Takes tensors on the CPU, with the real tokens first. The vectors still have all their features."""
        mask = torch.arange(ids.shape[1]) < lengths.unsqueeze(1)
        padded = ids.masked_fill(~mask, getattr(self.tokenizer, "pad_token_id", None) or 0)
        features = {"input_ids": upload(padded, device), "attention_mask": upload(mask.long(), device)}
        if self.network.device != device:
            self.network.to(device)
        return self.network(self.constants | features)

    def encode(self, texts: Sequence[str], device: torch.device, **options: Any) -> Tensor:
        """Both halves in one call of the library. The result is on the CPU."""
        with _tokenizer_lock:
            vectors = self.network.encode(list(texts), show_progress_bar=False, device=str(device), **options)
        return torch.from_numpy(vectors).float()

    def save(self, folder: str) -> None:
        with _tokenizer_lock:
            self.network.save(folder, create_model_card=False)

    def probe(self) -> Tensor:
        """One text's vector, in full precision whatever the caller has set."""
        exact = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
        with torch.autocast("cpu", enabled=False), exact:
            return self.encode([_IDENTIFYING_TEXT], torch.device("cpu"))[0]

    @torch.no_grad()
    def halves_equal_encode(self) -> bool:
        rows = list(map(torch.from_numpy, self.ids(_PROBES, self.token_limit)))
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        cpu = torch.device("cpu")
        with torch.autocast("cpu", enabled=False):
            ours = self.run(ids, torch.tensor(list(map(len, rows))), cpu)["sentence_embedding"][:, : self.kept_features]
            theirs = self.encode(_PROBES, cpu, batch_size=1)
        return bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())
