"""Starts a run's ranks, here or on Ray."""
