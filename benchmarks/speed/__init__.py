"""Speed benchmarks of xraydet against its peers: Ultralytics, transformers and pycocotools.

`cases.py` lists the CPU benchmarks. Each names a workload, which is a function that both `xraydet_workloads.py` and
`peer_workloads.py` define, and `runner.py` runs the two in separate processes. `gpu.py` is the GPU benchmark.
"""
