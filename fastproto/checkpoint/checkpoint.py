"""A model with its vocabulary and the record of its training."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fastproto.checkpoint.description import describe_model, rebuild_model, stored_part
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import (
    Contents,
    Tensors,
    check_destination,
    read_folder,
    storable,
    write_folder,
)
from fastproto.checkpoint.migrations import migrated_description
from fastproto.data import Vocabulary
from fastproto.data.outputs import claiming_folder
from fastproto.data.source import PathLike
from fastproto.models import Model
from fastproto.models.registry import Blueprint


@dataclass
class Checkpoint:
    """`Checkpoint(model).save(folder)` stores any `Model`.

    Attributes:
        vocabulary: the words of the model's encoder. One that is given here is handed to the encoder.
        training: how the model was trained, and on which classes.
    """

    model: Model
    vocabulary: Vocabulary = None  # type: ignore[assignment]
    training: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"model must be a Model, such as Model(encoder, head); got {type(self.model).__name__}")
        if self.vocabulary is not None:
            self.model.encoder.use_vocabulary(self.vocabulary)
            return
        own = getattr(self.model.encoder, "vocabulary", None)
        self.vocabulary = own if isinstance(own, Vocabulary) else Vocabulary([])

    def save(
        self, folder: PathLike, overwrite: bool = False, *, state: Tensors | None = None, weights: Tensors | None = None
    ) -> None:
        """Writes atomically. Files in the folder that are no part of a checkpoint stay as they are.

        An unfinished run adds the `state` that it would resume from, and may store other `weights` than the model's.
        """
        check_destination(folder, overwrite)
        description, own_weights = self.describe()
        with claiming_folder(folder) if Path(folder).is_dir() else nullcontext():  # a new one appears in one step
            check_destination(folder, overwrite)
            write_folder(Path(folder), Contents(description, weights or own_weights, self.vocabulary.words, state))

    @classmethod
    def load(cls, folder: PathLike, encoder: str | nn.Module | None = None, model: Blueprint = None) -> "Checkpoint":
        """Gives the model that was saved, in evaluation mode, or raises `CheckpointError`.

        Args:
            encoder: where the model's pretrained encoder is now, if it has moved.
            model: for a model of your own, a new one of the same shape, into which the weights are copied. Its head,
                or the class of either, will do if the encoder is one of fastproto's.
        """
        contents = read_folder(Path(folder))
        return cls.rebuild(folder, contents.description, contents.weights, contents.words, encoder, model)

    def count_trained(self, classes: Iterable[Any]) -> int:
        """How many of these classes the model was trained on."""
        return len(set(classes) & set(self.training.get("classes", [])))

    def describe(self) -> tuple[dict[str, Any], Tensors]:
        """What `rebuild` needs: plain data, and the weights."""
        description = describe_model(self.model) | {"training": self.training}
        return description, storable(stored_part(self.model).state_dict())

    @classmethod
    def rebuild(
        cls,
        where: PathLike,
        description: dict[str, Any],
        weights: Tensors,
        words: Any,
        encoder: str | nn.Module | None,
        model: Blueprint = None,
    ) -> "Checkpoint":
        """Takes the description that any release stored. `where` names the source in messages."""
        with reporting_damage(where):
            description = migrated_description(description)
        rebuilt = rebuild_model(where, description, weights, encoder, model)
        with reporting_damage(where):
            return cls(rebuilt, Vocabulary(words), dict(description["training"]))
