# One job to a GPU. A job that runs out of time is queued again, and goes on from its checkpoints.
defaults: [submitit_slurm, _self_]
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 3
