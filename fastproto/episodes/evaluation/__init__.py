"""Accuracy over many episodes."""

from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.run import evaluate, score

__all__ = ["Report", "evaluate", "score"]
