defaults:
  - command
  - dataset: file
  - _self_

model: ??? # a file; or a folder of them, or a list, whose scores are averaged
modules: {} # a model's own encoder, scorer or aggregator, by _target_
imports: [] # Python modules that register a learner of your own
embeddings: false # of the bags and their instances, by a network
heatmaps: true # or the most slides that are drawn
top_tiles: false # a sheet of the tiles that score highest
geojson: false # each slide's scores, for QuPath
slide_mpp: null # for that, if coordinates are micrometres: the slides' own micrometres to a pixel, a number or a table
best_conformers: true # each molecule's, as an SDF
review: 100 # the number of top instances in review.csv
suggest: 0 # in their place, so many instances whose labels would help most
resamples: 1000 # for the bootstrap intervals; 0 leaves them out
importance: false # of each feature, by shuffling it in these bags
device: auto
seed: 0

hydra:
  help:
    template: |
      Score new bags and their instances with a saved model. Where there are labels, give metrics too.

        python -m milgpu.predict model=RUN/model.safetensors dataset=file dataset.path=new.csv
        python -m milgpu.predict model=RUN/fold_models dataset=file dataset.path=new.csv

      Also: review, suggest, heatmaps, top_tiles, geojson, best_conformers, importance,
      resamples, device (auto, cpu, cuda, cuda:N). Add `--cfg job` to see every key.
