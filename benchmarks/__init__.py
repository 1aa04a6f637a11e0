"""Benchmarks of speed, memory and statistical validity. See docs/performance.md."""
