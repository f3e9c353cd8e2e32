from celery import shared_task

from core import pause
from core.wakeups import awake, wake
from training import uploads
from training.pools import tending
from training.scheduling import pace, scheduler


@shared_task(name="training.schedule")
def schedule() -> None:
    woken = awake("training.schedule")
    if not pause.is_on() and scheduler.run_once(with_queue=woken or pace.queue_is_due()):
        wake("training.schedule")


@shared_task(name="training.expire_uploads")
def expire_uploads() -> None:
    uploads.expire()


@shared_task(name="training.tend_pools")
def tend_pools() -> None:
    awake("training.tend_pools")
    tending.tend_due()


@shared_task(name="training.expire_pool_records")
def expire_pool_records() -> None:
    tending.expire()
