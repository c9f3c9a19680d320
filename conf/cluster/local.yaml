# @package _global_
# With --multirun, jobs run through submitit on this machine, all at once.
defaults:
  - override /hydra/launcher: submitit_local

resume: auto
hydra:
  launcher:
    timeout_min: 100000
    gpus_per_node: null # the jobs see the GPUs that the command sees
