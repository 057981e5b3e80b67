"""Modules that a vLLM server imports, in its own environment. They import nothing of ours."""
