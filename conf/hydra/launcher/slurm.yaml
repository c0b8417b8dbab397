# nnrmt -m hydra/launcher=slurm hydra.launcher.partition=gpu hydra.launcher.gpus_per_node=1 seed=0,1
defaults:
  - submitit_slurm

timeout_min: 240 # submitit's own default stops a job after an hour
# Slurm takes only one way to ask for each resource, so these give way to the others.
cpus_per_task: ${nnrmt_unless:4,cpus_per_gpu}
mem_gb: ${nnrmt_unless:16,mem_per_cpu,mem_per_gpu,mem}
array_parallelism: 32
