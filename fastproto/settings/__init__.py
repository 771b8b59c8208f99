"""What the command line has to know before it can parse. Nothing here imports PyTorch, which takes seconds."""
