"""vLLM, over HTTP: its servers, the sampler, and how weights reach it."""
