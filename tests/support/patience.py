"""How long a test waits before it takes something for hung.

It must never decide a test by the machine's speed. In CI a process may get a fifth of a core, and
the demo alone needs over 20 CPU-seconds to start.
"""

PATIENCE = 300
