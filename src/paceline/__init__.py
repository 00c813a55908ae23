"""Paceline: a fast OpenAI-compatible server for open models."""

__version__ = "0.1.0"
