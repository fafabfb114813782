# What every command shares.
hydra:
  output_subdir: null # a job writes .hydra itself, once the folder is its own
  job_logging:
    formatters:
      plain:
        format: "%(message)s"
    handlers:
      console:
        formatter: plain
      file:
        class: milgpu.cli.jobs.LogFile
        delay: true
