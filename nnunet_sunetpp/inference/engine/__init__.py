"""Preprocessing, tiling and ensembling on arrays, without file access."""
