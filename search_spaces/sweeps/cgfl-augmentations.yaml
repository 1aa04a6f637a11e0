# CGFL's figures 3, 5, 8 and 11: each combination of the three augmentations.
grid:
  - dataset: [tissue-ppi, cora, citeseer]
    method: &methods
      - cgfl
      - cgfl/no-node-drop
      - cgfl/no-edge-drop
      - cgfl/no-feature-mask
      - cgfl/no-node-drop+no-edge-drop
      - cgfl/no-node-drop+no-feature-mask
      - cgfl/no-edge-drop+no-feature-mask
    way: 2
    shot: 3
  - {dataset: [fold-ppi, ogbn-arxiv], method: *methods, way: 3, shot: 3}
  - {dataset: [letter-high, triangles, reddit-12k, enzymes], method: *methods, shot: 5}
seeds: 5
