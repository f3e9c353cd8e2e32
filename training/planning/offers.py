"""What pools and presets have to offer, at the prices that the meter would charge."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from fleet import catalogue, cheapest, quotes, specs
from fleet.cloud import LINUX, TypeSpec
from fleet.models import CloudAccount, Gpu, Host, HostStatus, InstanceState, LaunchProfile, Market
from fleet.pricing.book import PriceBook, from_catalogue
from training.models import Pool
from training.planning.presets import PRESETS
from training.planning.rules import Offer

NO_SPOT_PRICE = "No spot price is known yet, so that is the on-demand price: an upper bound."


@dataclass(frozen=True)
class Stock:
    """An offer, with what decides who may have it."""

    pool: Pool
    offer: Offer
    gpu_names: Sequence[str]
    """Any of these may be what it gets."""
    instance_types: Sequence[str]
    account_id: int | None
    only_for_team: int | None


def usual_profile() -> LaunchProfile | None:
    usable = LaunchProfile.objects.filter(account__disconnected_at=None)
    return usable.select_related("account").first()


class Stocktake:
    """Reads each thing once, when it is first needed."""

    def __init__(self, now: datetime) -> None:
        self._now = now

    @cached_property
    def _specs(self) -> dict[str, TypeSpec]:
        return specs.known()

    @cached_property
    def _book(self) -> PriceBook:
        return PriceBook(self._now)

    @cached_property
    def of_pools(self) -> list[Stock]:
        pools = list(Pool.objects.current().select_related("profile__account"))
        launching = [pool for pool in pools if pool.is_cloud and pool.profile]
        of_hosts = {pool.pk: pool for pool in pools if not pool.is_cloud}
        return [*map(self._of_cloud, launching), *(_of_hosts(of_hosts) if of_hosts else ())]

    def presets(self, *, spot: bool) -> list[Offer]:
        """Where the first launch profile would launch them, or else at the catalogue's prices."""
        if profile := usual_profile():
            firsts = [preset.instance_types[0] for preset in PRESETS.values()]
            quotes.want(profile.account, [profile.region], firsts)
        return [
            self._offer(preset.key, preset.instance_types, profile, spot=spot)
            for preset in PRESETS.values()
        ]

    def _of_cloud(self, pool: Pool) -> Stock:
        assert pool.profile
        offer = self._offer(pool.name, pool.instance_types, pool.profile, spot=pool.is_spot)
        most = pool.max_size if pool.fixed_size is None else pool.fixed_size
        return Stock(
            pool,
            replace(offer, pool_id=pool.pk, most_machines=most),
            [self._specs[name].gpu_model for name in pool.instance_types],
            pool.instance_types,
            pool.profile.account_id,
            None if pool.shared else pool.team_id,
        )

    def _offer(
        self, name: str, types: Sequence[str], profile: LaunchProfile | None, *, spot: bool
    ) -> Offer:
        """At the first type's price. Work must fit whichever type is launched."""
        kinds = [self._specs[one] for one in types]
        full, cheap = self._prices(kinds[0], profile, spot=spot)
        return Offer(
            pool=name,
            pool_id=None,
            machine=f"{types[0]}, {'spot' if spot else 'on-demand'}",
            gpus=min(math.floor(kind.gpu_count) or bool(kind.gpu_count) for kind in kinds),
            gpu_memory_mib=min(kind.gpu_memory_mib or 0 for kind in kinds) or None,
            most_machines=Pool().max_size,
            hourly_micros=full if cheap is None else cheap,
            price_note=NO_SPOT_PRICE if spot and cheap is None else "",
            spot=spot,
            on_demand_micros=None if cheap is None else full,
        )

    def _prices(
        self, spec: TypeSpec, profile: LaunchProfile | None, *, spot: bool
    ) -> tuple[int | None, int | None]:
        """On-demand, and in the cheapest spot zone."""
        if not profile:
            return _whole(from_catalogue(spec.name, catalogue.HOME_REGION, LINUX).micros), None
        account: CloudAccount = profile.account
        place = (account, profile.region, "", spec.name)
        full = _whole(quotes.price_now(self._book, *place, Market.ON_DEMAND).micros)
        offers = cheapest.offers(account, [profile.region], [spec]) if spot else ()
        return full, next((_whole(o.quote.micros) for o in offers if o.market == Market.SPOT), None)


def _whole(micros: Fraction | None) -> int | None:
    return None if micros is None else round(micros)


class _Alike(NamedTuple):
    pool_id: int
    team_id: int | None
    account_id: int | None
    instance_type: str
    gpu_name: str
    mib: int | None
    gpus: int


def _of_hosts(pools: dict[int, Pool]) -> Iterator[Stock]:
    """One for each group of hosts that are alike, at the price of its dearest."""
    hosts = Host.objects.filter(
        pools__in=pools, status=HostStatus.ATTACHED, instance__state=InstanceState.RUNNING
    )
    cards = defaultdict(list)
    gpus = Gpu.objects.filter(host__in=hosts, present=True)
    for host_id, name, mib in gpus.values_list("host", "name", "latest__memory_total_mib"):
        cards[host_id].append((name, mib))
    alike: dict[_Alike, list[int | None]] = defaultdict(list)
    about = ("team", "account", "instance_type", "cost__hourly_micros")
    for pk, pool_id, team_id, account_id, instance_type, micros in hosts.values_list(
        "pk", "pools", *(f"instance__{name}" for name in about)
    ):
        for (name, mib), count in (Counter(cards[pk]) or {("", None): 0}).items():
            share = micros and micros * (count or 1) // (len(cards[pk]) or 1)
            alike[_Alike(pool_id, team_id, account_id, instance_type, name, mib, count)].append(
                share
            )
    for group, prices in alike.items():
        pool, known = pools[group.pool_id], [price for price in prices if price is not None]
        machine = f"a host with {f'{group.gpus} × {group.gpu_name}' if group.gpus else 'no GPU'}"
        price = max(known) if len(known) == len(prices) else None
        offer = Offer(pool.name, pool.pk, machine, group.gpus, group.mib, len(prices), price)
        yield Stock(
            pool, offer, [group.gpu_name], [group.instance_type], group.account_id, group.team_id
        )
