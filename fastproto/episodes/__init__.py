"""Sampling episodes, training, evaluation, prediction and checkpoints."""

from fastproto.episodes.checkpoint import Checkpoint, CheckpointError
from fastproto.episodes.evaluation import evaluate
from fastproto.episodes.predictor import predict
from fastproto.episodes.report import Report
from fastproto.episodes.sampler import Episodes, EpisodeSampler
from fastproto.episodes.training import train

__all__ = ["Checkpoint", "CheckpointError", "EpisodeSampler", "Episodes", "Report", "evaluate", "predict", "train"]
