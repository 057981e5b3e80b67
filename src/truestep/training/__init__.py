"""A run: its checks, its components, the step, and the loop around the step."""
