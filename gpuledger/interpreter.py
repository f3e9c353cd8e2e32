"""Settings of Python itself, for processes that serve for a long time."""

import gc
import sys

# SQLite gives up the interpreter's lock for each row. Beside a busy thread, it would then wait
# 5 ms to get it back.
_SWITCH_AFTER_S = 0.0005


def settle() -> None:
    """Call this once everything is loaded.

    What start-up made lives for good. Scanning it again would pause a request for 100 ms, and
    would copy the memory that forked workers share.
    """
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_AFTER_S)
