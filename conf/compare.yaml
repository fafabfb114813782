defaults:
  - command
  - _self_

runs: ???
measures: [accuracy, auc]
resamples: 1000
alpha: 0.1
seed: 0

hydra:
  help:
    template: |
      Set runs of milgpu.train side by side: a table, results.csv and report.html.

        python -m milgpu.compare runs=multirun/2026-01-31/12-00-00
        python -m milgpu.compare 'runs=[sweep,outputs]' 'measures=[f1,auc]' hydra.run.dir=report

      Also: resamples (of the bootstrap), alpha (of the rank tests), seed.
