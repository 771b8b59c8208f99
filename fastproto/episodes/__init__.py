"""Sampling episodes, training, evaluation and checkpoints."""

from fastproto.episodes.checkpoint import Checkpoint, CheckpointError
from fastproto.episodes.evaluation import Report, evaluate
from fastproto.episodes.sampler import Episodes, EpisodeSampler
from fastproto.episodes.training import train

__all__ = ["Checkpoint", "CheckpointError", "EpisodeSampler", "Episodes", "Report", "evaluate", "train"]
