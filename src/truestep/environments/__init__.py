"""Plays episodes: the model's turns, and what tools, environments and simulated users answer."""
