# Other interpretations of the papers, where a default scores below the published result.
# No default was chosen from these.
grid:
  - &grace {dataset: [cora, citeseer], method: grace, shot: 5}
  - &cs {dataset: coauthor-cs, method: grace, way: 5, shot: 5}
  - &computers {dataset: amazon-computers, method: grace, shot: 1}
  - {<<: *grace, hidden: 512, dropout: 0.6, lr: 5e-4, patience: 5}
  - {<<: *cs, hidden: 128}
  - {<<: *computers, hidden: 128}
  - {<<: *cs, max_episodes: 10}
  - {<<: *cs, query_projection: true}
  - {<<: *computers, query_projection: true}
  - &cgfl {dataset: citeseer, method: [cgfl, cgfl/paper], shot: 3}
  - {<<: *cgfl, pretrain_steps: 500}
  - {<<: *cgfl, method: cgfl, hidden: 512}
seeds: 3
keep_weights: false
