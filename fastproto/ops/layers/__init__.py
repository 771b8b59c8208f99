"""Private ops that fuse whole layers of a model. They have C++ kernels only, so each also has a plain PyTorch path.

The choice between the two is made here, and never in a model.
"""
