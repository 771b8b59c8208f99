"""Sampling episodes, training, evaluation, prediction and checkpoints."""

from fastproto.checkpoint import Checkpoint, CheckpointError
from fastproto.classifier.audit import Audit, audit
from fastproto.classifier.predict import predict
from fastproto.episodes.evaluation import Report, evaluate
from fastproto.episodes.evaluation.comparison import Comparison, compare
from fastproto.episodes.evaluation.leaderboard import predict_episodes, save_episodes
from fastproto.episodes.evaluation.pictures import plot_confusion
from fastproto.episodes.evaluation.whole_set import evaluate_classifier
from fastproto.episodes.explaining.run import explain
from fastproto.episodes.forms import Episodes, PaddedEpisodes
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training import LazySGD, TrainingConfig, train
from fastproto.settings.evaluation import EvaluationConfig

__all__ = [
    "Audit",
    "Checkpoint",
    "CheckpointError",
    "Comparison",
    "EpisodeSampler",
    "Episodes",
    "EvaluationConfig",
    "LazySGD",
    "PaddedEpisodes",
    "Report",
    "TrainingConfig",
    "audit",
    "compare",
    "evaluate",
    "evaluate_classifier",
    "explain",
    "plot_confusion",
    "predict",
    "predict_episodes",
    "save_episodes",
    "train",
]
