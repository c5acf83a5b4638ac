"""Cross-validation, model comparison, and the evaluation of directories of masks."""
