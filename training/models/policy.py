from datetime import time

from django.core.exceptions import ValidationError
from django.db import models

from core.models import Team
from training.models.fields import count, share

_MOST = 1_000_000


class InferenceMode(models.TextChoices):
    FULL = "full"
    STANDARD = "standard"
    LIGHTWEIGHT = "lightweight"


class AllocationPolicy(models.Model):
    """The one row of thresholds by which runs are planned."""

    critical_score = share("critical", 0.95)
    high_score = share("high", 0.75)
    normal_score = share("normal", 0.5)
    low_score = share("low", 0.3)
    background_score = share("background", 0.1)

    spot_enabled = models.BooleanField("let runs use spot", default=True)
    on_demand_from_score = share("on-demand from this score", 0.9)
    on_demand_above_load = share("on-demand above this load", 0.9)

    full_from_score = share("full mode from this score", 0.7)
    full_below_load = share("full mode below this load", 0.5)
    standard_below_load = share("standard mode below this load", 0.8)

    full_batch_divisor = count("full: divide samples by", 50, 1, _MOST)
    full_batch_min = count("full: smallest batch", 1, 1, _MOST)
    full_batch_max = count("full: largest batch", 4, 1, _MOST)
    standard_batch_divisor = count("standard: divide samples by", 25, 1, _MOST)
    standard_batch_min = count("standard: smallest batch", 2, 1, _MOST)
    standard_batch_max = count("standard: largest batch", 8, 1, _MOST)
    lightweight_batch_divisor = count("lightweight: divide samples by", 20, 1, _MOST)
    lightweight_batch_min = count("lightweight: smallest batch", 2, 1, _MOST)
    lightweight_batch_max = count("lightweight: largest batch", 8, 1, _MOST)

    batch_requests_below_load = share("batch requests below this load", 0.7)
    batch_requests_above_samples = count("batch requests above this many samples", 50, 0, _MOST)
    reduce_depth_below_score = share("reduce search depth below this score", 0.4)
    reduce_depth_above_load = share("reduce search depth above this load", 0.8)
    light_checks_above_load = share("light output checks above this load", 0.85)

    peak_starts = models.TimeField(default=time(9), help_text="In the organisation's time zone.")
    peak_ends = models.TimeField(default=time(18), help_text="Off-peak runs start from then on.")

    class Meta:
        verbose_name_plural = "allocation policy"
        constraints = [models.CheckConstraint(condition=models.Q(id=1), name="one_policy")]

    def __str__(self) -> str:
        return "Allocation policy"

    @classmethod
    def get(cls) -> "AllocationPolicy":
        return cls.objects.get_or_create(id=1)[0]

    def clean(self) -> None:
        for mode in InferenceMode.values:
            _, least, most = self.batch_rule(mode)
            if None not in (least, most) and least > most:
                raise ValidationError({f"{mode}_batch_max": "It is below the smallest batch."})
        for name in ("peak_starts", "peak_ends"):
            if isinstance(at := getattr(self, name), time) and (at.second or at.microsecond):
                raise ValidationError({name: "Give hours and minutes only."})

    def score_of(self, priority: str) -> float:
        return float(getattr(self, f"{priority}_score"))

    def batch_rule(self, mode: str) -> tuple[int, int, int]:
        """The divisor, and the bounds."""
        divisor, least, most = (
            getattr(self, f"{mode}_batch_{part}") for part in ("divisor", "min", "max")
        )
        return divisor, least, most


class Quota(models.Model):
    team = models.OneToOneField(Team, models.CASCADE, related_name="+")
    gpus = count("GPUs", 8, 0, _MOST, "The most that the team's runs hold at one time.")

    class Meta:
        ordering = ["team__key"]

    def __str__(self) -> str:
        return f"GPU quota of {self.team}"
