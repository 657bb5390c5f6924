"""Samples to model inputs: padded batches, the loader, and padding-free packs."""
