"""Text: templates, tokens and stop strings. No sockets and no weights."""
