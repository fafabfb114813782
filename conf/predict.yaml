defaults:
  - command
  - dataset: file
  - _self_

model: ???
modules: {} # a model's own encoder, scorer or aggregator, by _target_
imports: [] # Python modules that register a learner of your own
heatmaps: true
device: auto
seed: 0

hydra:
  help:
    template: |
      Score new bags and their instances with a saved model. Where there are labels, give metrics too.

        python -m milgpu.predict model=RUN/model.safetensors dataset=file dataset.path=new.csv

      Also: device (auto, cpu, cuda, cuda:N). Add `--cfg job` to see every key.
