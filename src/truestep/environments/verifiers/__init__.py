"""Plays an environment of verifiers as an agent program, with its tasks as the rows."""
