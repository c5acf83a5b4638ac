"""Prediction with trained models, model packing, explanation and export."""
