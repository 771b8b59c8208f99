"""Judges the kernels against the float64 reference, on this machine. The test suite uses the same cases and measure."""
