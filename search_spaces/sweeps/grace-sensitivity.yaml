# GRACE's figure 4: the bandwidth σ and the gate's temperature τ, one at a time.
grid:
  - dataset: &data [cora, citeseer, amazon-computers, coauthor-cs]
    method: grace
    way: 2
    shot: 5
    kernel_sigma: [0.1, 0.25, 0.5, 1, 2, 4, 10]
  - {dataset: *data, method: grace, way: 2, shot: 5, gate_tau: [0.25, 0.5, 1, 2, 4, 8]}
seeds: 5
