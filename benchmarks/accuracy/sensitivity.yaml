# One parameter at a time, far from its default.
grid:
  - &grace {dataset: [cora, citeseer], method: grace, shot: 3, split: [1234, 1, 2, 4, 5]}
  - {<<: *grace, kernel_sigma: [0.1, 10]}
  - {<<: *grace, gate_tau: [0.25, 8]}
  - {<<: *grace, residual_lambda: [1e-4, 1e-2]}
  - {<<: *grace, calibration_beta: [-2, 2]}
  - {<<: *grace, hidden: 128}
  - &cgfl {<<: *grace, dataset: [cora, citeseer, letter-high], method: cgfl, shot: 5}
  - {<<: *cgfl, node_drop: [0, 0.5]}
  - {<<: *cgfl, edge_drop: [0, 0.6]}
  - {<<: *cgfl, feature_mask: [0, 0.6]}
  - {<<: *cgfl, ema_tau: [0.9, 0.999]}
keep_weights: false
