"""vLLM's client and processes, for samplers and teachers."""
