"""Statistics, tables, figures and the HTML report, computed from stored runs."""
