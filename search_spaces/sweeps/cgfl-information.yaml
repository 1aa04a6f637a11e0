# CGFL's tables 2, 4, 7 and 8: the information that each layer discards.
grid:
  - dataset: [tissue-ppi, cora, citeseer]
    method: &methods [cgfl, cgfl/inductive, g-meta, meta-gnn]
    way: 2
    shot: 3
  - {dataset: [fold-ppi, ogbn-arxiv], method: *methods, way: 3, shot: 3}
  - dataset: [letter-high, triangles, reddit-12k, enzymes]
    method: [cgfl, cgfl/inductive, g-meta, gin]
    shot: 5
seeds: 5
analyses: information
