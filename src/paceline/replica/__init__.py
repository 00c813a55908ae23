"""The worker process: a message loop around an engine."""
