"""Turns rows into groups of rollouts with their rewards, and reports on them."""
