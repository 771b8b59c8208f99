"""Triton kernels, one file for each op. A file ends in the op's `Launchers`, which the back end calls."""
