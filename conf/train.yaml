defaults:
  - command
  - learner: sil
  - dataset: digits
  - metric: bag_auc
  - search: none
  - threshold: none
  - _self_

cv:
  folds: 10
  repeats: 1
seed: 0

hydra:
  help:
    template: |
      Cross-validate a learner, then fit it on all bags and save it.

        python -m milgpu.train learner=sil
        python -m milgpu.train learner=mi_svm_bag dataset=musk1 search=random metric=bag_accuracy
        python -m milgpu.train dataset=file dataset.path=bags.csv learner.C=10
        python -m milgpu.train -m learner=sil,milr dataset=digits,musk1

      $APP_CONFIG_GROUPS
      Also: cv.folds, cv.repeats, seed, device (auto, cpu, cuda, cuda:N). Add `--cfg job` to see every key.
