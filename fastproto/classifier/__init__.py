"""Classifying queries by a fixed support set: `predict` and `FewShotClassifier`."""
