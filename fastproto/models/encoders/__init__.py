"""Encoders turn examples into tensors, and those into vectors. `base.Encoder` says what one must offer."""
