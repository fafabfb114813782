defaults:
  - command
  - learner: auto
  - dataset: digits
  - metric: bag_auc
  - search: none
  - calibration: none
  - threshold: auto
  - _self_

cv:
  folds: 10
  repeats: 1
  keep_models: false # in fold_models/
spatial: null # auto, or a share from 0 to 1: how far the instances' scores are smoothed over their coords
review: 100 # the number of top instances in review.csv
suggest: 0 # in their place, so many instances whose labels would help most
resamples: 1000 # for the bootstrap intervals; 0 leaves them out
importance: false # of each feature, by shuffling it in the held-out bags
embeddings: false # of the held-out bags and their instances, by the saved network
heatmaps: 100 # the most held-out slides that are drawn; true draws all
top_tiles: false # a sheet of the tiles that score highest
geojson: false # each slide's scores, for QuPath
slide_mpp: null # for that, if coordinates are micrometres: the slides' own micrometres to a pixel, a number or a table
best_conformers: false # each molecule's, as an SDF
checkpoint_seconds: 30 # the least time between two checkpoints of a network
device: auto
seed: 0

hydra:
  help:
    template: |
      Cross-validate a learner, then fit it on all bags and save it.

        python -m milgpu.train dataset=file dataset.path=bags.csv
        python -m milgpu.train learner=mi_svm_bag dataset=musk1 search=random metric=bag_accuracy
        python -m milgpu.train learner=net learner/aggregator=max
        python -m milgpu.train -m learner=sil,milr,abmil dataset=digits,musk1 hydra/launcher=joblib

      learner    auto, boosted_trees, sil, mi_svm_instance, mi_svm_bag, mica, ki_svm, mi_smo, mi_graph,
                 mind, miles, summary_svm, summary_forest, sil_forest, sil_logistic, milr, sil_wrapper,
                 sil_net, net, abmil, conjunctive, sm_mil, dsmil, clam, transmil, citation_knn, dd, mdd,
                 emdd, minnd, tld, tld_simple, simple_mi, mi_wrapper, optimal_ball, mi_boost, one_sided,
                 apr, miti, miri, id3_mi, ripper_mi, dd_svm, mi_ensemble, blum_kalai, smil, stmil, sbmil,
                 miss_svm
      dataset    digits, gaussian, file, slides, musk1, musk2, elephant, fox, tiger, mutagenesis, birds,
                 hockey, sival, sival_bags, uci, uci_mi
      metric     bag_ or instance_, then auc, accuracy, balanced_accuracy, average_precision, f1, tpr,
                 tnr; log_loss, brier; r2, rmse, mae, spearman; c_index
      search     none, random, grid      calibration  none, sigmoid
      threshold  auto, none, bags, one_sided; recall, precision or budget, with threshold.level

      Open the run's report.html. To teach the model, fill in its review.csv: dataset.annotation=FILE.
      Also: cv.folds, cv.repeats, suggest, spatial, importance, seed, device, hydra.run.dir, repeat=RUN.
      Add `--cfg job` to see every key, and `--config-dir DIR` for choices of your own.
