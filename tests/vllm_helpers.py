"""What the tests of vLLM's sampler and teacher share."""


def at(*servers, **keys):
    return {"name": "vllm", "url": [server.url for server in servers], **keys}


def worst_gap(result):
    return max(line["logp_diff_abs_max"] for line in result.metrics if line["step"])
