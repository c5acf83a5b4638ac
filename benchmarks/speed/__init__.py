"""Times prediction, training and loading, each beside its reference."""
