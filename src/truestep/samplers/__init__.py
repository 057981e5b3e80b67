"""Samplers draw completions, and record the distribution that each token came from."""
