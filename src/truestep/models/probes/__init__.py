"""Turns on each fast path that reproduces the model's own forward."""
