"""Segmentation and detection metrics on arrays. docs/evaluation.md defines each."""
