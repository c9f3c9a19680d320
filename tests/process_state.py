"""A script that fails if the Python API changes process-wide state. Its arguments are a training run's overrides."""

import argparse
import gc
import importlib
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import xraydet


def capture_process_state():
    import cv2
    import numpy as np
    import torch
    from hydra import version
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf.basecontainer import BaseContainer

    loggers = [logging.getLogger(), logging.getLogger("xraydet")]
    return {
        **{f"environment variable {name}": value for name, value in os.environ.items()},
        "sys.argv": sys.argv.copy(),
        "sys.path": sys.path.copy(),
        "working directory": os.getcwd(),
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "argparse": dict(vars(argparse.ArgumentParser)),
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.initialized(), version.getbase()),
        "resolvers": dict(BaseContainer._resolvers),
        "logging": [(logger.handlers.copy(), logger.level, logger.propagate) for logger in loggers],
        "warning filters": warnings.filters.copy(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "thread counts": (cv2.getNumThreads(), torch.get_num_threads()),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "python RNG": random.getstate(),
        "numpy RNG": np.random.get_state()[1].tolist(),
        "torch RNG": torch.get_rng_state().tolist(),
    }


def main():
    assert not {"torch", "hydra"} & sys.modules.keys(), "import xraydet must import neither torch nor Hydra"
    # These libraries change the environment or the warning filters when they are imported.
    for name in ("cv2", "scipy.optimize", "scipy.stats", "torch._dynamo", "torch.utils.tensorboard", "torchvision"):
        importlib.import_module(name)
    import hydra

    Path("plugins").mkdir()
    Path("plugins/empty.py").touch()
    Path("conf").mkdir()
    Path("conf/app.yaml").write_text("key: value")
    with hydra.initialize_config_dir(os.path.abspath("conf"), version_base="1.2"):
        initial_state = capture_process_state()
        result = xraydet.train([*sys.argv[1:], "solver.epochs=1", "plugins=plugins/empty.py"])
        xraydet.evaluate([f"checkpoint={result.best_checkpoint}", "plots=false"])
        xraydet.load(result.best_checkpoint).screen([next(Path("outputs/synthetic").rglob("val/*.[jp][pn]g"))])
        final_state = capture_process_state()
        assert hydra.compose("app").key == "value"
    changed_keys = [key for key in initial_state | final_state if initial_state.get(key) != final_state.get(key)]
    assert not changed_keys, changed_keys


if __name__ == "__main__":
    main()
