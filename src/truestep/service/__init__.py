"""A training service that speaks Tinker's protocol: many tenants' LoRA adapters on one base model.

A request goes from `routes` to `operations`, which checks it and hands a job to the `scheduler`. One thread runs all
jobs, and only that thread touches the model or the `shards`. Samples on vLLM's servers have a second one.
"""
