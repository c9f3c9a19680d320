defaults:
  - _command
  - _self_

output_dir: outputs/report/${now:%Y-%m-%d_%H-%M-%S_%f}
runs: null # directories or glob patterns; the runs of train, eval and profile below them
baseline: null # a row's label or a run directory; by default the first row
split: null # by default test if every run has it, otherwise val; val for the folds of a cross-validation
resamples: 1000 # for the bootstrap confidence intervals
names: [] # renames rows: [ROW=NAME,...], where ROW is a row's label or a run directory
published: false # true also quotes the papers' results on this dataset; matching quotes only those of the runs' models
published_dataset: null # opixray, sixray, dvxray or xpi8; by default the runs' data.name
plots: true
max_scans: 200 # the most scans that report.html embeds, at about 60 kB each; 0 embeds none
