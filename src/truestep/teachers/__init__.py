"""Teachers score the student's tokens."""
