# Searches GRACE and CGFL on handwritten digits, as nodes and as graphs; no download.
grid:
  - {dataset: digits, method: [grace, cgfl], way: 3, shot: 5, split: 0}
  - {dataset: digit-graphs, method: cgfl, way: 3, shot: 5, split: 0}
seeds: 2
set:
  hidden: 32
  max_episodes: 100
search:
  trials: 12
