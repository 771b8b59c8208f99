"""Whole models: evaluation and training steps, beside plain eager PyTorch."""
