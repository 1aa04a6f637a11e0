"""Operators and components that several methods share."""
