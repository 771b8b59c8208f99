"""A trained model on disk. Nothing is pickled, and nothing that a file names is imported."""

from fastproto.episodes.checkpoint.checkpoint import Checkpoint
from fastproto.episodes.checkpoint.errors import CheckpointError
from fastproto.episodes.checkpoint.folder import MANIFEST, check_destination

__all__ = ["MANIFEST", "Checkpoint", "CheckpointError", "check_destination"]
