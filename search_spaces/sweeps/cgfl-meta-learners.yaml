# CGFL's table 9: MAML, MAML++ and ALFA. The paper has ogbn-arxiv only.
grid:
  - dataset: ogbn-arxiv
    method: &methods [cgfl, cgfl/maml-plus, cgfl/alfa]
    way: 3
    shot: [3, 5]
  - {dataset: [cora, citeseer], method: *methods, way: 2, shot: [3, 5]}
  - {dataset: [letter-high, triangles], method: *methods, shot: 5}
seeds: 5
