"""What episodes and the classifier share: choosing a model, encoding examples, and scoring held-out ones.

`identity` and `copies` say which examples are the same, and `folds` holds those out together.
"""
