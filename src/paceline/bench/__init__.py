"""`paceline bench`: load for any OpenAI-compatible server, and its figures."""
