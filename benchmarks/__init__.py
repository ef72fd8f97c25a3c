"""Scripts that measure clinfer, and the reference models they run."""

import os

# Timed runs need the final kernels. The benchmarks of a first start turn these round.
os.environ.setdefault("CLINFER_BACKGROUND", "0")
os.environ.setdefault("CLINFER_AWAIT_MEGAKERNELS", "1")
