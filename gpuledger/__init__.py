import gc

# At the usual 700, collecting takes a seventh of the time that a command needs to start.
gc.set_threshold(20_000)

from gpuledger.celery import app as celery_app  # noqa: E402

__all__ = ["celery_app"]
