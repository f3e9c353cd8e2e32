from celery import shared_task

from core.wakeups import awake, wake
from training import uploads
from training.scheduling import scheduler


@shared_task(name="training.schedule")
def schedule() -> None:
    awake("training.schedule")
    if scheduler.run_once():
        wake("training.schedule")


@shared_task(name="training.expire_uploads")
def expire_uploads() -> None:
    uploads.expire()
