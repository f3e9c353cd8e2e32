from django.db import models

from training.models.attempts import Attempt


class Stall(models.Model):
    """A time in which no step finished. It ends with its attempt at the latest."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="stalls")
    step = models.BigIntegerField(default=0, help_text="The last that finished before it.")
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True, db_index=True)
    gpus = models.PositiveIntegerField("GPUs", default=0)
    idle_gpus = models.PositiveIntegerField(
        "idle GPUs", default=0, help_text="When it was noticed. The others looked busy."
    )

    class Meta:
        ordering = ["-id"]
        constraints = [models.UniqueConstraint(fields=["attempt", "started_at"], name="one_stall")]

    def __str__(self) -> str:
        return f"Stall at step {self.step:,}"
