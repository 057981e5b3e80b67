"""Plays an environment of OpenEnv, through its protocol: one WebSocket is one session."""
