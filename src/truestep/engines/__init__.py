"""Engines hold the trainable weights, and compute gradients and updates. They know no algorithm."""
