from datetime import timedelta
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone

from core.models import Team
from core.models.fields import one_line
from core.money import MAX_HOURLY_RATE, DollarField, to_dollars, to_micros
from core.periods import this_month
from fleet.models.prices import EARLIEST

# A client's clock may run a little ahead of ours.
_CLOCK_SLACK = timedelta(minutes=5)


class UsageImport(models.Model):
    """One file's entries, which can be undone together."""

    name = models.CharField(max_length=200)
    imported_by = models.CharField(max_length=150, blank=True)
    imported_at = models.DateTimeField(default=timezone.now)
    rows = models.PositiveIntegerField(help_text="The entries that it added.")
    cost = DollarField(help_text="Of those entries, as they were imported.")

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return self.name


class UsageEntry(models.Model):
    """GPU time from somewhere that we do not watch."""

    gpu_type = models.CharField("GPU type", max_length=100, validators=[one_line])
    hours = models.DecimalField(
        max_digits=11,
        decimal_places=6,
        validators=[MinValueValidator(Decimal("0.000001")), MaxValueValidator(Decimal(20_000))],
        help_text="Counted back from the end, and split where they cross midnight UTC.",
    )
    cost_per_hour = DollarField(
        validators=[MaxValueValidator(MAX_HOURLY_RATE)],
        help_text="USD, for all the GPUs that ran together.",
    )
    purpose = models.CharField(max_length=100, validators=[one_line])
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="+")
    ended_at = models.DateTimeField(
        default=timezone.now, validators=[MinValueValidator(EARLIEST)], help_text="UTC."
    )
    imported_in = models.ForeignKey(
        UsageImport, models.CASCADE, null=True, editable=False, related_name="entries"
    )
    import_key = models.CharField(
        max_length=64,
        null=True,
        blank=True,
        unique=True,
        editable=False,
        help_text="A digest of the row that it was read from, so that no row is imported twice.",
    )

    class Meta:
        verbose_name_plural = "usage entries"
        ordering = ["-ended_at", "-id"]

    def __str__(self) -> str:
        return f"{self.hours.normalize():f} h of {self.gpu_type}"

    def clean(self) -> None:
        if self.ended_at and self.ended_at > timezone.now() + _CLOCK_SLACK:
            raise ValidationError({"ended_at": "Usage cannot end in the future."})

    @property
    def cost(self) -> Decimal:
        return to_dollars(to_micros(self.hours * self.cost_per_hour))


class OpeningBalance(models.Model):
    """What was spent in a month before we were watching. It is booked on the month's first day."""

    month = models.DateField(validators=[MinValueValidator(EARLIEST.date())])
    amount = DollarField(help_text="USD. Enter only what is missing: it is added to the month.")
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="+")
    purpose = models.CharField(max_length=100, blank=True, validators=[one_line])

    class Meta:
        ordering = ["-month", "-id"]

    def __str__(self) -> str:
        return f"Opening balance for {self.month:%B %Y}"

    def clean(self) -> None:
        if not self.month:
            return
        if self.month.day != 1 or self.month > this_month():
            raise ValidationError({"month": "Choose this month or an earlier one."})
