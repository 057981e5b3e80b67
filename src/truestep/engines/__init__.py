"""Engines hold the trainable weights. They know no algorithm."""
