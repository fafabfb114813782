# The paper's learners, and those that its section 2.3 surveys.
defaults: [bag_vs_instance, _self_]
learners:
  APR: {_target_: milgpu.learners.APR}
  DD-SVM: {_target_: milgpu.learners.DDSVM}
  ID3-MI: {_target_: milgpu.learners.ID3MI}
  MITI: {_target_: milgpu.learners.MITI}
  MIRI: {_target_: milgpu.learners.MIRI}
  RIPPER-MI: {_target_: milgpu.learners.RIPPERMI}
  MI-Ensemble: {_target_: milgpu.learners.MIEnsemble, estimator: {_target_: milgpu.learners.MITI}}
  Blum-Kalai: {_target_: milgpu.learners.BlumKalai}
  sMIL: {_target_: milgpu.learners.SMIL}
  stMIL: {_target_: milgpu.learners.StMIL}
  sbMIL: {_target_: milgpu.learners.SbMIL}
  MissSVM: {_target_: milgpu.learners.MissSVM}
