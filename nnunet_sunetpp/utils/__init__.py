"""Helpers that any layer may use: atomic writes, logging, devices and processes."""
