from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from core.access import Can, allows
from core.models import Team
from core.models.fields import ListField, one_line
from fleet.models.accounts import CloudAccount, validate_region
from fleet.models.launches import Each

lasting_place = RegexValidator(
    r"^(s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[^\x00-\x1f]*)?|/[^\x00-\x1f]*)\Z",
    "Give s3://bucket/prefix, or a folder's whole path on the hosts, such as /mnt/shared.",
)


class LaunchProfileQuerySet(models.QuerySet["LaunchProfile"]):
    def granted_to(self, user: Any) -> "LaunchProfileQuerySet":
        usable = self.filter(account__disconnected_at=None)
        if allows(user, Can.ADMINISTER):
            return usable
        return usable.filter(pk__in=self.filter(teams__members=user.pk).values("pk"))


class LaunchProfile(models.Model):
    """Where and how machines are launched. Admins set it, and grant it to teams."""

    ASKED_FIELDS = (
        "name",
        "account",
        "region",
        "teams",
        "subnet_ids",
        "security_group_ids",
        "instance_profile",
        "key_name",
        "disk_gib",
        "image",
        "efa",
        "checkpoint_place",
    )

    name = models.CharField(max_length=100, unique=True, validators=[one_line])
    account = models.ForeignKey(CloudAccount, models.CASCADE, related_name="launch_profiles")
    region = models.CharField(max_length=40, validators=[validate_region])
    teams = models.ManyToManyField(
        Team, blank=True, related_name="+", help_text="Their ML users may launch with it."
    )
    subnet_ids = ListField(
        "subnets",
        blank=True,
        default=list,
        validators=[Each(r"subnet-[0-9a-f]{8,17}", "a subnet's id")],
        help_text="One for each zone to use. Empty means the default VPC.",
    )
    security_group_ids = ListField(
        "security groups",
        blank=True,
        default=list,
        validators=[Each(r"sg-[0-9a-f]{8,17}", "a security group's id")],
    )
    instance_profile = models.CharField(
        max_length=300,
        blank=True,
        validators=[one_line],
        help_text="Its name or ARN. Commands need one that allows SSM.",
    )
    key_name = models.CharField("key pair", max_length=255, blank=True, validators=[one_line])
    disk_gib = models.PositiveIntegerField(
        "root disk in GiB",
        default=200,
        validators=[MinValueValidator(8), MaxValueValidator(16384)],
    )
    image = models.CharField(
        max_length=300,
        blank=True,
        validators=[
            RegexValidator(
                r"^(ami-[0-9a-f]{8,17}|/[\w./-]+)\Z", "Give an AMI id, or an SSM parameter's path."
            )
        ],
        help_text="An AMI id or an SSM parameter. Empty means AWS's Deep Learning AMI.",
    )
    efa = models.BooleanField("attach an EFA interface where the type has one", default=False)
    checkpoint_place = models.CharField(
        max_length=500,
        blank=True,
        validators=[lasting_place],
        help_text="For runs that name none: s3://bucket/prefix. The instance profile needs access.",
    )

    objects = LaunchProfileQuerySet.as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.account_id and self.region and self.region not in self.account.regions:
            raise ValidationError(
                {"region": f"{self.account} does not watch {self.region}. Add it there first."}
            )
