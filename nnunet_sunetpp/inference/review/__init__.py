"""Flags predictions for manual review, without importing torch or nnU-Net."""
