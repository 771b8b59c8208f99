"""For each op, its inputs and its baselines."""
