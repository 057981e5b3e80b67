"""Computes completions token by token, on a cache, and draws each token."""
