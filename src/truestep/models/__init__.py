"""What samplers, teachers and engines share: loading a model, packing, attention, heads and decoding."""
