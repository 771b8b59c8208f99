"""Classifies queries by a fixed set of examples: `FewShotClassifier`, and `predict` and `audit` on top of it."""
