"""What goes wrong in reading a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

import safetensors

from fastproto.data.source import PathLike

DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError, safetensors.SafetensorError)


class CheckpointError(ValueError):
    """A folder holds no checkpoint that this version can read, or not one of the model that was given."""


class ModelNeededError(CheckpointError):
    """The checkpoint holds a user's own model, which the user must supply."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Pass a new one of the same shape, or its class, as model="


@contextmanager
def reporting_damage(where: PathLike, errors: tuple[type[Exception], ...] = DAMAGE) -> Iterator[None]:
    """Turns the errors that unexpected content causes into one that names the checkpoint."""
    try:
        yield
    except CheckpointError:
        raise
    except errors as error:
        detail = f"unknown or missing {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CheckpointError(f"the checkpoint {where} is damaged: {detail[:300]}") from None
