# CGFL's figures 2b, 4b, 7 and 10: accuracy by the share of training labels.
grid:
  - dataset: [tissue-ppi, cora, citeseer]
    method: &methods [cgfl, g-meta, meta-gnn, protonet]
    way: 2
    shot: 3
    label_rate: &rates [0.1, 0.2, 0.3, 0.4, 0.5, 1]
  - {dataset: [fold-ppi, ogbn-arxiv], method: *methods, way: 3, shot: 3, label_rate: *rates}
  - dataset: [letter-high, triangles, reddit-12k, enzymes]
    method: [cgfl, gin, gin-knn]
    shot: 5
    label_rate: *rates
seeds: 5
