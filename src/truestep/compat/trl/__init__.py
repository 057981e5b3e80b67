"""TRL's GRPO classes. transformers' Trainer keeps the loop, and truestep samples and computes the gradients."""
