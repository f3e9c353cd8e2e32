from celery import shared_task

from core.wakeups import awake, wake
from training.scheduling import scheduler


@shared_task(name="training.schedule")
def schedule() -> None:
    awake("training.schedule")
    if scheduler.run_once():
        wake("training.schedule")
