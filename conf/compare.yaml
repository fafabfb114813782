defaults:
  - command
  - _self_

runs: ???
reference: null # a learner's name in the tables, or a run's folder, from which paired differences are taken
order: null # the learners and the data sets that come first, as in [milr,sil]
rename: null # their names in the tables, as in {sil:SIL,sweep/3:Ours}
measures: [accuracy, auc]
resamples: 1000
alpha: 0.1
seed: 0

hydra:
  help:
    template: |
      Set runs of milgpu.train and milgpu.predict side by side: tables as text, CSV, HTML and LaTeX.

        python -m milgpu.compare runs=multirun/2026-01-31/12-00-00 reference=sil
        python -m milgpu.compare 'runs=[sweep,outputs]' 'measures=[f1,auc]' hydra.run.dir=report

      reference gives each learner's paired difference from that one.
      'order=[milr,sil]' and 'rename={sil:SIL}' arrange the rows and the columns.
      Also: resamples (of the bootstrap), alpha (of the rank tests), seed.
