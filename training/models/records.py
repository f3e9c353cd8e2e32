from django.db import models
from django.utils import timezone

from training.models.attempts import Attempt, Job
from training.models.runs import Run


class TimelineEntry(models.Model):
    class Level(models.TextChoices):
        INFO = "info"
        WARNING = "warning"

    run = models.ForeignKey(Run, models.CASCADE, related_name="timeline")
    at = models.DateTimeField(default=timezone.now)
    level = models.CharField(max_length=10, choices=Level, default=Level.INFO)
    text = models.TextField()

    class Meta:
        verbose_name_plural = "timeline entries"
        ordering = ["id"]


class LogChunk(models.Model):
    """Characters `start` to `end` of a run's log. A gap between two chunks is what was cut."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="log_chunks", db_index=False)
    job = models.ForeignKey(Job, models.CASCADE, related_name="log_chunks")
    start = models.BigIntegerField()
    end = models.BigIntegerField()
    text = models.TextField()

    class Meta:
        ordering = ["start"]
        constraints = [models.UniqueConstraint(fields=["run", "start"], name="one_chunk_a_place")]


class ProgressPoint(models.Model):
    """For charts. A long attempt's points are thinned, so that they stay few."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="points")
    at = models.DateTimeField()
    step = models.BigIntegerField()
    step_seconds = models.FloatField(null=True)
    metrics = models.JSONField(default=dict, help_text="Null is not a finite number.")

    class Meta:
        ordering = ["id"]
