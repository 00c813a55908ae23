"""Checkpoints, model families and the native decoder."""
