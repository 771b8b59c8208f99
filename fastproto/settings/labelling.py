"""The defaults of `suggest`, without PyTorch."""

SUGGESTIONS = 100
