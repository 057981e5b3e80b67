"""Rows from files, the hub or a generator, and their rendering into prompts."""
