"""The benchmark of training steps on a GPU. `run_gpu.py` runs it."""
