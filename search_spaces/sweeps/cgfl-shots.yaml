# CGFL's figures 2a, 4a, 6 and 9: accuracy by the number of shots.
grid:
  - dataset: [tissue-ppi, cora, citeseer]
    method: &methods [cgfl, g-meta, meta-gnn, protonet, sgc-proto]
    way: 2
    shot: &shots [1, 2, 3, 4, 5]
  - {dataset: [fold-ppi, ogbn-arxiv], method: *methods, way: 3, shot: *shots}
  - dataset: [letter-high, triangles, reddit-12k, enzymes]
    method: [cgfl, gin, gin-knn, degree-counts]
    shot: [5, 10, 15, 20]
seeds: 5
