"""The stages of a run: pretraining, meta-training and the test."""
