"""Families with no native decoder: their `transformers` definition runs over our kernels."""
