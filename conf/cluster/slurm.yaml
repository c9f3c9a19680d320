# @package _global_
# With --multirun, each job is submitted to Slurm. After preemption or a timeout it saves, requeues and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm

resume: auto
hydra:
  launcher:
    partition: null
    timeout_min: 240
    max_num_timeout: 100
    signal_delay_s: 300 # time to finish a validation and save
    gpus_per_task: ${devices} # one task starts all ranks; cpus_per_gpu does not work with gpus_per_node
    cpus_per_gpu: 8
    mem_per_gpu: 32G
    additional_parameters:
      requeue: true
