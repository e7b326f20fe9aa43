"""The HTTP server of `finetune serve`. It needs the `serve` extra."""
