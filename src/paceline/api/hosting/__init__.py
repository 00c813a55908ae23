"""The models that a server holds, from their options to their last request."""
