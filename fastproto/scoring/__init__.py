"""What episodes and the classifier share: choosing a model, encoding examples, and scoring held-out ones."""
