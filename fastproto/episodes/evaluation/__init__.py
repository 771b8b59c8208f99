"""Accuracy over many episodes."""

from fastproto.episodes.evaluation.measuring import score
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.run import evaluate

__all__ = ["Report", "evaluate", "score"]
