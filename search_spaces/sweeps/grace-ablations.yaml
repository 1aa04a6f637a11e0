# GRACE's tables 5 to 9: without an expert, the calibration, or an input of the gate.
grid:
  - dataset: [cora, citeseer, amazon-computers]
    method: &parts [grace, grace/no-high, grace/no-low, grace/no-cal, grace/no-both]
    way: 2
    shot: [1, 3, 5]
  - {dataset: coauthor-cs, method: *parts, way: [2, 5], shot: [3, 5]}
  - {dataset: [dblp, corafull, ogbn-arxiv], method: *parts, way: [5, 10], shot: [3, 5]}
  - dataset: [cora, citeseer, amazon-computers]
    method: &gate [grace/gate-no-x, grace/gate-no-diff, grace/gate-no-std, grace/gate-no-degree]
    way: 2
    shot: 1
  - {dataset: [coauthor-cs, ogbn-arxiv], method: *gate, way: 5, shot: 3}
  - {dataset: [dblp, corafull], method: *gate, way: 5, shot: 5}
seeds: 5
