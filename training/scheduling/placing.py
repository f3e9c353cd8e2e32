"""Finding what the hosts have free, and starting an attempt on them."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from core import heartbeats
from fleet import allocations, placement, quotes
from fleet.models import Gpu, GpuState, Host, HostStatus, InstanceState, Interruption, Market
from fleet.models.gpus import WORKING_STATES
from fleet.pricing.book import PriceBook
from training import lifecycle
from training.models import Attempt, Job, Outcome, Run, RunMarket, Runner, RunState
from training.recommending import learning
from training.scheduling import caps, machines
from training.scheduling.choosing import Card, Machine, Need, Seat

ASKING_WITHIN = timedelta(seconds=25)
_AVOIDED_FOR = timedelta(minutes=15)


def survey(now: datetime) -> list[Machine]:
    runners = Runner.objects.filter(
        heard_at__gt=now - ASKING_WITHIN,
        host__status=HostStatus.ATTACHED,
        host__instance__state=InstanceState.RUNNING,
    )
    noticed = Interruption.objects.filter(deadline__gt=now - machines.LEFT_FOR_AWS)
    ending = set(noticed.values_list("instance", flat=True))
    open_jobs = Job.objects.filter(ended_at=None, attempt__run__gpus=0)
    without_gpus = Counter(open_jobs.values_list("host", flat=True))
    hosts = Host.objects.filter(pk__in=runners.values("host")).defer("latest", "identity_document")
    found = {}
    for host in hosts.select_related("instance__attempt__launch", "instance__cost"):
        instance = host.instance
        assert instance
        found[host.pk] = Machine(
            host.pk,
            host.name,
            instance.team_id,
            instance.account_id,
            instance.region,
            instance.instance_type,
            spot=instance.market == Market.SPOT,
            launched_by=instance.attempt.launch.run if instance.attempt else "",
            closed=bool(host.drained_at or instance.asked_to or instance.pk in ending),
            jobs_without_gpus=without_gpus[host.pk],
            purpose=instance.purpose,
            gpu_count=math.ceil(instance.gpu_count),
            hourly_micros=instance.cost.hourly_micros if hasattr(instance, "cost") else None,
        )
    gpus = Gpu.objects.filter(host__in=runners.values("host"), present=True).with_state(now)
    split = set(gpus.filter(latest__mig_enabled=True).values_list("pk", flat=True))
    columns = ("pk", "host", "uuid", "name", "state", "suspect", "promised_ppm")
    for pk, host_id, uuid, name, state, suspect, promised in gpus.values_list(*columns):
        if machine := found.get(host_id):
            healthy = state in WORKING_STATES and not suspect and pk not in split
            # Nobody else works on a run's own machine, whatever its last reading says.
            unused = not promised if machine.launched_by else state == GpuState.IDLE
            machine.cards.append(Card(uuid, name, healthy, healthy and unused))
    return list(found.values())


def why_gone(host: Host, now: datetime) -> str:
    """Empty while a host that has asked for jobs may still be there."""
    patience = settings.GPULEDGER_LOST_AFTER
    assert host.instance
    if host.instance.state not in (InstanceState.RUNNING, InstanceState.UNKNOWN):
        return f"{host} is {host.instance.state_label.lower()}."
    if host.status == HostStatus.RETIRED:
        return f"{host} was retired."
    if now - host.runner.heard_at > patience and heartbeats.up_for(now) > patience:
        return f"{host} has not been heard since {host.runner.heard_at:%H:%M:%S} UTC."
    return ""


def need_of(run: Run, now: datetime) -> Need:
    jobs = Job.objects.filter(attempt__run=run.pk or 0)
    taken_away = Q(fault__in=[Outcome.PREEMPTED, Outcome.EVICTED]) | Q(outcome="interrupted")
    avoid = jobs.filter(taken_away, ended_at__gt=now - _AVOIDED_FOR).values_list("host", flat=True)
    has_run = run.state not in (RunState.QUEUED, RunState.LAUNCHING)
    profiles_place = run.checkpoints_last and not run.checkpoint_place and run.profile
    avoided, home = set(avoid) if has_run else set(), run.checkpoint_host
    return Need(
        run.label,
        run.team_id,
        run.gpus,
        run.nodes,
        run.gpu_model,
        run.instance_types,
        allows_spot=run.market != RunMarket.ON_DEMAND,
        account_id=profiles_place.account_id if profiles_place else None,
        avoid=avoided,
        last_host_id=jobs.filter(node_rank=0).values_list("host", flat=True).last()
        if has_run
        else None,
        checkpoint_host_id=run.checkpoint_host_id,
        awaited_host=home.name
        if home and home.pk not in avoided and not why_gone(home, now)
        else "",
    )


def start(run: Run, seats: Sequence[Seat]) -> None:
    """The caller holds the run's lock. Raises ValidationError if a GPU has just been taken."""
    _settle_checkpoints(run, seats)
    attempt = run.attempts.create(
        number=run.attempts.count() + 1, expected_step=run.checkpoint_step or 0
    )
    for rank, seat in enumerate(seats):
        _seat(attempt, rank, seat)
    learning.predict(attempt)
    run.waiting_since, run.deadline = None, caps.nearest(run, timezone.now()).at
    run.save()
    where = ", ".join(seat.machine.name for seat in seats[:4])
    where += f" and {len(seats) - 4} more" if len(seats) > 4 else ""
    lifecycle.note(run, f"Attempt {attempt.number} goes to {where}.")
    lifecycle.move(run, RunState.STARTING, "Fetching its code and setting it up.")
    lifecycle.hasten(run)


def _settle_checkpoints(run: Run, seats: Sequence[Seat]) -> None:
    first, profile = seats[0].machine, run.profile
    if run.checkpoint_host and run.checkpoint_host_id != first.host_id:
        lifecycle.note(
            run,
            f"Its checkpoints were only on {run.checkpoint_host}, which cannot take it, so it "
            "starts from step 0. Give runs a checkpoint place that outlives their hosts.",
            warning=True,
        )
        run.checkpoint_step = run.checkpoint_at = run.checkpoint_host = None
        run.checkpoint_path = ""
    if run.checkpoints_last or run.checkpoint_host or not first.launched_by:
        return
    if profile and profile.checkpoint_place:
        run.checkpoints = f"{profile.checkpoint_place.rstrip('/')}/{run.checkpoints}"


def _seat(attempt: Attempt, rank: int, seat: Seat) -> None:
    run = attempt.run
    host = Host.objects.select_related("instance__account", "instance__cost").get(
        pk=seat.machine.host_id
    )
    instance, on_demand = host.instance, None
    assert instance
    if seat.machine.launched_by and instance.account:
        place = (instance.account, instance.region, "", instance.instance_type)
        micros = quotes.price_now(PriceBook(timezone.now()), *place, Market.ON_DEMAND).micros
        on_demand = None if micros is None else round(micros)
    job = attempt.jobs.create(node_rank=rank, host=host, on_demand_micros=on_demand)
    if not seat.cards:
        return
    job.allocations.set(
        allocations.allocate(
            placement.Need(len(seat.cards)),
            run=run.label,
            team=run.team,
            purpose=run.purpose,
            owner=run.owner,
            host=host,
            gpu_uuids=[card.uuid for card in seat.cards],
            actor=None,
        )
    )
    if run.max_cost and hasattr(instance, "cost") and instance.cost.hourly_micros is None:
        text = f"{host} has no price, so its time does not count towards the dollar cap."
        lifecycle.note(run, text, warning=True)
