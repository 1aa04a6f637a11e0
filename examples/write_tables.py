"""Writes the tutorial's tables into the working directory, from scikit-learn's handwritten digits.

Each image is a node, linked to the five that are most like it. The eights and nines have no label.
"""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])

digits = load_digits()
ids = np.array([f"{number:04}" for number in range(len(digits.target))])
truth = pd.DataFrame({"id": ids, "label": WORDS[digits.target]})
new = digits.target >= 8

pixels = pd.DataFrame(digits.data / 16, columns=digits.feature_names)
truth.assign(label=truth.label.mask(new)).join(pixels).to_csv("nodes.csv", index=False)
sources, targets = kneighbors_graph(digits.data, 5).nonzero()
pd.DataFrame({"source": ids[sources], "target": ids[targets]}).to_csv("edges.csv", index=False)
truth[new].groupby("label").head(5).to_csv("examples.csv", index=False)
truth[new].id.to_csv("wanted.csv", index=False)
