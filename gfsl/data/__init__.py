"""Labelled graphs: their representation, the catalog of data sets, and file readers."""
