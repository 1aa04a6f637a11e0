"""The methods. Each paper's method is one module that follows the paper's order."""
