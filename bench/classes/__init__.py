"""Many classes: exact search, pruning, accuracy on real data, and growth with N."""
