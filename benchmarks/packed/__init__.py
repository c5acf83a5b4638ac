"""Whole commands with packed models, beside nnUNetv2_predict."""
