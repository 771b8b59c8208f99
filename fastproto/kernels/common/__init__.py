"""What the Triton kernels and their launchers share."""
