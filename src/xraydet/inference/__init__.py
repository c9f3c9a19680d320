"""From images to verdicts: the predictor, its backends, input checks, tiling and calibration."""
