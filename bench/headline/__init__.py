"""The speed figures of the README and of docs/performance.md, as medians of several runs."""
