"""Saving launch profiles, and which teams may use them."""

from collections.abc import Iterable

from django.core.exceptions import PermissionDenied
from django.db import transaction

from core import access, audit
from core.models import Team, User
from fleet.models import LaunchProfile


@transaction.atomic
def save_profile(profile: LaunchProfile, *, teams: Iterable[Team], actor: audit.Actor) -> None:
    before, granted = list(profile.teams.all()) if profile.pk else [], list(teams)
    audit.save(profile, actor=actor, also={"teams": (before, granted)})
    profile.teams.set(granted)


def check_granted(profile: LaunchProfile, team: Team | None, actor: User) -> None:
    granted = team and profile.teams.filter(pk=team.pk).exists()
    if not granted and not access.allows(actor, access.Can.ADMINISTER):
        raise PermissionDenied(f"The launch profile {profile} is not granted to {team}.")
