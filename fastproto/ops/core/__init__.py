"""What makes a formula and its kernels into a PyTorch op: checks, allocation, autograd and registration."""
