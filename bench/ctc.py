"""`lidbench.bench.ctc.recogniser` is the public name of `systems/recogniser.py`."""

import sys

from .systems import recogniser

sys.modules[f"{__name__}.recogniser"] = recogniser  # as `os` does for `os.path`
