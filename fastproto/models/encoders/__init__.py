"""Encoders turn examples into tensors, and those into vectors. `base.Encoder` says what one must offer.

Where an encoder differs, it should override a method of that class, so that other code need not ask for its kind.
"""
