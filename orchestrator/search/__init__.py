"""Turns cells into packs of runs, and their results into trials. It needs no Ray or torch."""
