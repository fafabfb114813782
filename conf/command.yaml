# What every command shares.
defaults:
  - _self_
  - override hydra/job_logging: milgpu

hydra:
  output_subdir: null # a job writes .hydra itself, once the folder is its own
  job_logging:
    formatters:
      plain:
        format: "%(message)s"
    handlers:
      console:
        formatter: plain
