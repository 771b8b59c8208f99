"""Triton kernels, one file per op. Each offers `forward` and `backward`, over the operands of the C++ kernel."""
