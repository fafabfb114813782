_target_: milgpu.studies.bag_vs_instance.run
source: uci # or uci_mi, the authors' own sets
tables: [adult, spam, diabetes, tictactoe, transfusion]
most_train: 12000 # instances; the paper's largest sets have these
most_test: 4000
datasets: {} # name: {_target_: milgpu.read, path: ...}
test_share: 0.3
learners: # with Weka's settings
  MISVM: {_target_: milgpu.learners.MISVMInstance, kernel: linear, scale: minmax, max_iter: 500}
  MISMO: {_target_: milgpu.learners.MISMO, kernel: linear, scale: minmax, normalize: false}
  MILR: {_target_: milgpu.learners.MILR, C: 5e5}
  CitationKNN-1: {_target_: milgpu.learners.CitationKNN, k: 1}
  CitationKNN-3: {_target_: milgpu.learners.CitationKNN, k: 3}
  CitationKNN-5: {_target_: milgpu.learners.CitationKNN, k: 5}
  CitationKNN-7: {_target_: milgpu.learners.CitationKNN, k: 7}
  MINND-1: {_target_: milgpu.learners.MINND, k: 1}
  MINND-3: {_target_: milgpu.learners.MINND, k: 3}
  MINND-5: {_target_: milgpu.learners.MINND, k: 5}
  MINND-7: {_target_: milgpu.learners.MINND, k: 7}
  MDD: {_target_: milgpu.learners.MDD}
  MIEMDD: {_target_: milgpu.learners.EMDD}
  TLD: {_target_: milgpu.learners.TLD}
  TLDSimple: {_target_: milgpu.learners.TLDSimple}
  SimpleMI: {_target_: milgpu.learners.SimpleMI}
  MIWrapper: {_target_: milgpu.learners.MIWrapper}
  MIOptimalBall: {_target_: milgpu.learners.OptimalBall}
