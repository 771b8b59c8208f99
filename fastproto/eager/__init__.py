"""The `torch` back end: every op in plain PyTorch, a bounded chunk at a time, on any device.

Each file has the `Passes` of the op of the same name. `chunks.py` cuts a call, and `common.py` has what the ops share.
"""
