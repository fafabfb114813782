defaults:
  - command
  - source: ???
  - _self_

path: ???
out: ???
device: auto
seed: 0

hydra:
  help:
    template: |
      Make bags from molecules or from images. The same command goes on where it was stopped.

        python -m milgpu.extract source=molecules path=in.csv out=bags.parquet source.label=active
        python -m milgpu.extract source=images path=slides out=features source.tile=224 source.mpp=0.5

      molecules  a table with SMILES, a .smi file or an SDF; needs scripts/setup molecules
      images     a folder of images or whole slides; needs scripts/setup images

      Add `--cfg job` to see every key.
