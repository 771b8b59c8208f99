"""From flat vectors and labels to the (N, K, D) layout that the ops take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def group_by_class(x: Tensor, labels: Tensor | Sequence[Any]) -> tuple[Tensor, Tensor, Any]:
    """Groups rows by label, keeping their order within a class. Differentiable in `x`.

    K depends on the labels' values, so on a GPU this waits for the device.

    Args:
        x: (M, D).
        labels: (M,): a tensor, or a sequence or array of labels that can be sorted, such as strings.

    Returns:
        `support` (N, K, D), padded with zeros to the largest class; `support_mask` (N, K), bool; and the N
        sorted classes, as a tensor if `labels` is one and a list otherwise.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"group_by_class: x must be a tensor (M, D), got {type(x).__name__}")
    if x.dim() != 2:
        raise ValueError(f"group_by_class: x must have shape (M, D), got {tuple(x.shape)}")
    classes, class_of_row = _number_labels(labels)
    if class_of_row.shape != x.shape[:1]:
        raise ValueError(
            f"group_by_class: labels must have shape (M,) with M = {len(x)} as in x, got {tuple(class_of_row.shape)}"
        )
    class_of_row = class_of_row.to(x.device)
    counts = torch.bincount(class_of_row, minlength=len(classes))
    mask = torch.arange(int(counts.max()) if len(x) else 0, device=x.device) < counts[:, None]
    support = x.new_zeros(*mask.shape, x.shape[1])
    return support.index_put((mask,), x[class_of_row.argsort(stable=True)]), mask, classes


def _number_labels(labels: Any) -> tuple[Any, Tensor]:
    """The sorted classes, and each label's position among them."""
    if isinstance(labels, Tensor):
        classes, positions = labels.unique(return_inverse=True)
        missing = bool(classes.isnan().any())
    else:
        try:
            values = [label.item() if hasattr(label, "item") else label for label in labels]
            classes = sorted(set(values))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"group_by_class: labels must be single values of one sortable kind ({error})") from None
        index = {label: i for i, label in enumerate(classes)}
        positions = torch.tensor([index[label] for label in values], dtype=torch.int64)
        missing = any(label != label for label in classes)
    if missing:
        raise ValueError("group_by_class: labels must not hold NaN")
    return classes, positions
