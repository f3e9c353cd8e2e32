from django.db import models

from training.models.attempts import Attempt


class Prediction(models.Model):
    """What an attempt at a described workload was expected to do, and what it did."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, related_name="prediction")
    kind = models.CharField(max_length=200, help_text="What makes workloads alike.")
    params = models.BigIntegerField("parameters", db_index=True)
    gpu = models.CharField("GPU", max_length=100)
    gpus = models.PositiveIntegerField("GPUs")
    capacity_gib = models.FloatField()

    predicted_gib = models.FloatField(help_text="On each GPU, as NVML counts it.")
    measured_gib = models.FloatField(null=True)
    predicted_step_seconds = models.FloatField(null=True)
    measured_step_seconds = models.FloatField(null=True)
    ran_out = models.BooleanField("ran out of memory", default=False)
    counts = models.BooleanField(
        default=False, help_text="It has run for long enough to learn from."
    )

    formula_gib = models.FloatField(null=True, help_text="Reserved, before any correction.")
    formula_step_seconds = models.FloatField(null=True, help_text="Before any correction.")
    sampled_until = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"Prediction for {self.attempt}"
