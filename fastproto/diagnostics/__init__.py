"""What `fastproto info` and `fastproto check` report. The tests use the same cases and measure of accuracy."""
