"""Tells from a state_dict which published model it belongs to, and builds it."""

import os
import pickle
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastproto.compat.mlman import PublishedMLMAN
from fastproto.compat.proto import PublishedHATT, PublishedProto

_WRAPPER = re.compile(r"(?<![^.])module\.")  # DataParallel's, wherever in a name it stands


def from_state_dict(state_dict: Mapping[str, Tensor]) -> nn.Module:
    """The model that these weights belong to, with copies of them, in evaluation mode.

    Call it as `model(support, query, N, K, Q)`, where `support` and `query` are dicts of `word`, `pos1`, `pos2` and
    `mask`. Proto and Proto-HATT return the logits and the predictions; MLMAN also returns its inconsistency.

    Parameters keep the authors' names, without DataParallel's `module.` segments. Padding reaches the results as it
    does in their code. Proto and Proto-HATT pool over it. MLMAN adds 100 to the score of two real tokens instead of
    masking, and its maximum sees the zeros that pad a sentence to the longest of its batch.
    """
    if isinstance(state_dict, Mapping) and isinstance(inner := state_dict.get("state_dict"), Mapping):
        state_dict = inner
    if not isinstance(state_dict, Mapping) or not all(
        isinstance(name, str) and isinstance(x, Tensor) for name, x in state_dict.items()
    ):
        raise TypeError("state_dict must map parameter names to tensors")
    weights = {_WRAPPER.sub("", name): x.detach().clone() for name, x in state_dict.items()}
    if len(weights) < len(state_dict):
        raise ValueError("state_dict holds the same parameter with and without a `module.` segment")
    is_mlman = any(name.startswith("lstm_enhance.") for name in weights)
    is_hatt = any(name.startswith(("conv1.", "conv2.", "conv_final.")) for name in weights)
    kind = PublishedMLMAN if is_mlman else PublishedHATT if is_hatt else PublishedProto
    try:
        with torch.device("meta"):
            model = kind({name: x.shape for name, x in weights.items()})
        model.load_state_dict(weights, assign=True)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise ValueError(f"state_dict is not that of the published Proto, Proto-HATT or MLMAN: {detail}") from None
    return model.eval()


def load(path: str | os.PathLike[str]) -> nn.Module:
    """`from_state_dict` of a checkpoint file of the published code, on the CPU. Only tensors are read from it."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{path} is not a checkpoint of tensors alone, and loading anything else could run code; "
                'save it as torch.save({"state_dict": model.state_dict()}, path)'
            ) from None
        except Exception as error:  # a damaged file fails in whichever way its bytes lead to
            raise ValueError(f"{path} is damaged, or not a PyTorch checkpoint ({type(error).__name__})") from None
    try:
        return from_state_dict(content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
