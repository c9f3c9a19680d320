# The options of every command.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

plugins: [] # modules or .py files that register your own components

# xraydet creates the output directory and writes the log itself.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
