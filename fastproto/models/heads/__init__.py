"""Heads classify vectors from any encoder. `base.Head` says what one must offer."""
