"""Episodic training."""

from fastproto.episodes.training.optim import LazySGD
from fastproto.episodes.training.run import train
from fastproto.models import MODELS
from fastproto.models.model import Recipe
from fastproto.settings.training import TrainingConfig

RECIPES = {name: model.recipe for name, model in MODELS.items()}  # of the published models

__all__ = ["RECIPES", "LazySGD", "Recipe", "TrainingConfig", "train"]
