# The papers' ablations at the defaults, in one setting of each data set.
grid:
  - dataset: [cora, citeseer, amazon-computers, coauthor-cs]
    method: [grace, grace/no-high, grace/no-low, grace/no-cal, grace/no-both]
    shot: 3
    split: &splits [1234, 1, 2, 4, 5]
  - dataset: [cora, citeseer]
    method: [grace/gate-no-x, grace/gate-no-diff, grace/gate-no-std, grace/gate-no-degree]
    shot: 3
    split: *splits
  - dataset: [cora, citeseer, letter-high, triangles, enzymes]
    method: [cgfl, cgfl/teacher, cgfl/inductive, cgfl/no-pretrain]
    shot: 5
    split: *splits
keep_weights: false
