"""The comparison of each op with eager PyTorch, which `fastproto bench` and the suite in bench/ both run."""
