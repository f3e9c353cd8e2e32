"""For short jobs, which would spend a third of their CPU scanning what torch's import makes."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
