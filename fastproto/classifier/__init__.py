"""Classifies queries by a fixed set of examples: `FewShotClassifier`, and `predict` and `audit` on top of it.

`estimator` has the class. A classifier is its `contents` and its `decisions`. `prepared` makes each decision when it is
first needed, and `answers` builds the rows. `snapshot` is the one state that a call holds throughout. `changes` adds,
corrects and forgets, and `pool` and `pool_regression` learn from unlabelled rows.
"""
