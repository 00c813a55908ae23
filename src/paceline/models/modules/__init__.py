"""Puts our kernels inside a model that is written in PyTorch."""
