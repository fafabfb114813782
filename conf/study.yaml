defaults:
  - command
  - study: bag_vs_instance
  - _self_

device: auto
seed: 0
n_jobs: null # processes; null is one for each core, or one on a GPU

hydra:
  run:
    dir: outputs/study/${hydra.runtime.choices.study}
  help:
    template: |
      Run one of the papers' experiments. The same command goes on where it was stopped.

        python -m milgpu.study study=bag_vs_instance_quick
        python -m milgpu.study study=sil_vs_mi_labelled study.candidates=20

      Studies: bag_vs_instance, sample_complexity, sil_vs_mi, each also with _quick;
               bag_vs_instance_cited, sil_vs_mi_labelled.
      Also: seed, n_jobs, device (auto, cpu, cuda, cuda:N). Add `--cfg job` to see every key.
