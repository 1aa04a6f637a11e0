"""Exports stored runs as model files, trains them again, and predicts with the models."""
