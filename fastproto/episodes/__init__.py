"""Sampling episodes, training, evaluation, prediction and checkpoints."""

from fastproto.episodes.checkpoint import Checkpoint, CheckpointError
from fastproto.episodes.evaluation import Report, evaluate
from fastproto.episodes.evaluation.whole_set import evaluate_classifier
from fastproto.episodes.prediction.audit import Audit, audit
from fastproto.episodes.prediction.predictor import predict
from fastproto.episodes.sampler import Episodes, EpisodeSampler
from fastproto.episodes.training import LazySGD, TrainingConfig, train

__all__ = [
    "Audit",
    "Checkpoint",
    "CheckpointError",
    "EpisodeSampler",
    "Episodes",
    "LazySGD",
    "Report",
    "TrainingConfig",
    "audit",
    "evaluate",
    "evaluate_classifier",
    "predict",
    "train",
]
