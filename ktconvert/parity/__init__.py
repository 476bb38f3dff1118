"""Measures a pack against its source: each tensor, each layer, and the logits."""
