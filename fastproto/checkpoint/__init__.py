"""A trained model on disk. Nothing is pickled, and nothing that a file names is imported."""

from fastproto.checkpoint.checkpoint import Checkpoint
from fastproto.checkpoint.errors import CheckpointError
from fastproto.checkpoint.folder import MANIFEST, check_destination

__all__ = ["MANIFEST", "Checkpoint", "CheckpointError", "check_destination"]
