_target_: milgpu.studies.sil_vs_mi.run
sival_pairs: 12
bird_bags: 0
datasets: {} # name: {_target_: milgpu.read, path: ...}
learners:
  KI-SVM: {_target_: milgpu.learners.KISVM}
  MICA: {_target_: milgpu.learners.MICA}
  mi-SVM: {_target_: milgpu.learners.MISVMInstance}
  MI-SVM: {_target_: milgpu.learners.MISVMBag}
  SIL: {_target_: milgpu.learners.SIL}
  SIL-threshold: {_target_: milgpu.learners.Thresholded, method: bags, estimator: {_target_: milgpu.learners.SIL}}
space:
  gamma: {low: 1e-6, high: 10.0, log: true}
  C: {low: 1e-2, high: 1e5, log: true}
candidates: 10
folds: 10
inner_folds: 5
metric: bag_auc
alpha: 0.1
