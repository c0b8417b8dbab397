# nnrmt -m hydra/launcher=slurm hydra.launcher.partition=gpu hydra.launcher.gpus_per_node=1 seed=0,1
defaults:
  - submitit_slurm

timeout_min: 240 # submitit's own default stops a job after an hour
cpus_per_task: 4
mem_gb: 16
array_parallelism: 32
