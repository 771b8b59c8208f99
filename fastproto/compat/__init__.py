"""Runs the weights of the published Proto, Proto-HATT and MLMAN on fastproto's kernels.

The modules have the authors' call signature, return values and parameter names. They also keep the authors' handling
of padding, on which those weights depend.
"""

from fastproto.compat.loading import from_state_dict, load

__all__ = ["from_state_dict", "load"]
