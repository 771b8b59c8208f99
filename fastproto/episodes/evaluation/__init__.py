"""Accuracy over many episodes.

`whole_set` scores a fitted classifier instead, `leaderboard` a file of episodes, and `comparison` several heads or
groups of checkpoints.
"""

from fastproto.episodes.evaluation.measuring import score
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.run import evaluate

__all__ = ["Report", "evaluate", "score"]
