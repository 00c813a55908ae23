"""Scheduling, running and sampling batches of token ids."""
