"""Episodes on cached features: the whole call of `evaluate` beside a batched loop in PyTorch."""
