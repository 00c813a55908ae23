"""Generating text, in OpenAI's and Anthropic's protocols."""
