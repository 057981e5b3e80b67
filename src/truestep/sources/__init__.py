"""Where a step's examples come from: the model's own samples, or the data."""
