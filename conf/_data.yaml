# The options of every dataset. A file in data/ adds its reader's options.
data:
  name: null # the registered dataset reader
  root: null
  lists: null # a directory with your own train.txt, val.txt and test.txt
  split_seed: 0 # for splits that xraydet assigns; `seed` never changes them
  group_duplicates: true # splits that xraydet assigns keep near-duplicate scans together
  group_by: null # they also keep scans together whose relative paths give the same match of this regular expression
  folds: null # the number of folds into which train and val are partitioned for cross-validation
  fold: 0 # the fold that is val, from 0
  allow_overlap: false # train even if a scan or a bag is in two splits
  class_map: null # rename, merge and drop classes: {Folding_Knife: Knife, Hammer: null}
  crowd: null # crowd regions are ignored (ignore) or ordinary annotations (object); required if most of a class is crowd
  exif_frame: null # whether boxes use the upright or the stored pixels of a scan with an EXIF rotation, if its labels do not tell
  limit: null # the maximum number of scans in each split, for a quick trial
  skip_bad: false # skip unusable scans with a warning, instead of stopping
  benign_share: null # the benign fraction of each training epoch; null uses every benign scan once
  white_level: null # the 16-bit value of air; null estimates it from each scan
  views: [OL, SD] # scans named ID_OL and ID_SD are views of one bag; [] makes each scan a bag
