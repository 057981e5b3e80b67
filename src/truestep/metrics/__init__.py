"""The log-prob gap, what a run is judged by, and the rules of all warnings."""
