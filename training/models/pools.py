from django.db import models
from django.urls import reverse
from django.utils import timezone

from core.models import Team
from core.models.fields import ListField, one_line
from fleet.models import Host, LaunchProfile, Market
from fleet.models.launches import LAUNCH_MARKETS, Each
from training.models.fields import count

_MOST_MACHINES = 2000
_AN_HOUR = 3600


class PoolKind(models.TextChoices):
    CLOUD = "cloud", "Cloud machines that it launches"
    HOSTS = "hosts", "Hosts that you have"


class PoolQuerySet(models.QuerySet["Pool"]):
    def current(self) -> "PoolQuerySet":
        return self.filter(deleted_at=None)


class Pool(models.Model):
    """A named group of capacity. A deleted one is kept, for the runs that it had."""

    SCALING_FIELDS = (
        "min_size",
        "max_size",
        "fixed_size",
        "target_utilization",
        "target_queue_depth",
        "scale_up_step",
        "scale_up_period",
        "scale_up_window",
        "scale_down_step",
        "scale_down_period",
        "scale_down_window",
    )
    CLOUD_FIELDS = (
        "profile",
        "instance_types",
        "market",
        "on_demand_fallback",
        "team",
        "shared",
        "purpose",
    )
    ASKED_FIELDS = ("name", "kind", "hosts", *CLOUD_FIELDS, *SCALING_FIELDS)

    name = models.CharField(max_length=60, validators=[one_line])
    kind = models.CharField(max_length=10, choices=PoolKind, default=PoolKind.CLOUD)
    hosts = models.ManyToManyField(Host, blank=True, related_name="pools")

    profile = models.ForeignKey(
        LaunchProfile,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="launch profile",
    )
    instance_types = ListField(
        blank=True,
        default=list,
        validators=[Each(r"[a-z0-9-]+\.[a-z0-9-]+", "an EC2 instance type")],
        help_text="The first choice, then any fallbacks: g5.xlarge, g6.xlarge.",
    )
    market = models.CharField(max_length=20, choices=LAUNCH_MARKETS, default=Market.ON_DEMAND)
    on_demand_fallback = models.BooleanField("use on-demand if no spot can be had", default=False)
    team = models.ForeignKey(
        Team,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="It pays for the time that no run holds. With none, every team may use the pool.",
    )
    shared = models.BooleanField("other teams may use it too", default=False)
    purpose = models.CharField(max_length=100, blank=True, validators=[one_line])

    min_size = count("fewest machines", 1, 0, _MOST_MACHINES)
    max_size = count("most machines", 8, 1, _MOST_MACHINES)
    fixed_size = count("fixed size", None, 0, _MOST_MACHINES, "Empty means that it autoscales.")
    target_utilization = count("target utilization, in percent", 70, 1, 100)
    target_queue_depth = count(
        "target queue depth", 50, 1, 1_000_000, "For each machine. For training runs, try 1."
    )
    scale_up_step = count("add at most", 2, 1, 100, "Machines, in each period.")
    scale_up_period = count("period for adding", 120, 1, 1800, "Seconds.")
    scale_up_window = count("wait before adding", 60, 0, _AN_HOUR, "Seconds of higher demand.")
    scale_down_step = count("remove at most", 1, 1, 100, "Machines, in each period.")
    scale_down_period = count("period for removing", 120, 1, 1800, "Seconds.")
    scale_down_window = count("wait before removing", 300, 0, _AN_HOUR, "Seconds of lower demand.")

    changed_at = models.DateTimeField(default=timezone.now, editable=False)
    deleted_at = models.DateTimeField(null=True, editable=False)
    due_at = models.DateTimeField(
        default=timezone.now, null=True, editable=False, help_text="Empty once it is wholly gone."
    )

    target_size = models.PositiveIntegerField(default=0, editable=False)
    reason = models.TextField(blank=True, editable=False, help_text="Why it has that target.")
    obstacle = models.TextField(blank=True, editable=False, help_text="Why it cannot reach it.")
    growing_at = models.DateTimeField(
        null=True, editable=False, help_text="When it last had machines on their way."
    )
    history = models.JSONField(default=dict, editable=False, help_text="The autoscaler's memory.")
    draining = models.JSONField(
        default=list, editable=False, help_text="The ids of instances that take no new work."
    )
    unread_since = models.JSONField(
        default=dict, editable=False, help_text="By instance id, for those that give no reading."
    )
    held_since = models.DateTimeField(
        null=True, editable=False, help_text="Set while a budget holds its growth back."
    )
    declined_at = models.DateTimeField(
        null=True, editable=False, help_text="When finance last declined its growth."
    )

    objects = PoolQuerySet.as_manager()

    class Meta:
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("pool", args=[self.pk])

    @property
    def is_cloud(self) -> bool:
        return self.kind == PoolKind.CLOUD

    @property
    def is_spot(self) -> bool:
        return self.is_cloud and self.market == Market.SPOT

    def is_open_to(self, team_id: int | None) -> bool:
        return self.shared or self.team_id in (None, team_id)


class PoolSample(models.Model):
    """How a pool stood, once a minute."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="samples", db_index=False)
    at = models.DateTimeField()
    utilization = models.FloatField(null=True, help_text="Percent, over the machines that report.")
    queue_depth = models.BigIntegerField(null=True)
    ready = models.PositiveIntegerField(help_text="Machines that take work.")
    machines = models.PositiveIntegerField(help_text="With those that start up, drain or fail.")
    target_size = models.PositiveIntegerField()

    class Meta:
        ordering = ["at"]
        constraints = [models.UniqueConstraint(fields=["pool", "at"], name="one_pool_sample")]


class PoolDecision(models.Model):
    class Action(models.TextChoices):
        SCALE_UP = "scale_up"
        SCALE_DOWN = "scale_down"
        LAUNCH = "launch"
        DRAIN = "drain"
        KEEP = "keep"
        TERMINATE = "terminate"
        WAIT = "wait"

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="decisions")
    at = models.DateTimeField(default=timezone.now)
    action = models.CharField(max_length=10, choices=Action)
    target_size = models.PositiveIntegerField(help_text="After it.")
    text = models.TextField()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return self.text
