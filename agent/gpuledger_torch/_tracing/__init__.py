"""A training step on fake tensors, which have shapes and no data."""
