"""What presets cost, and what a pool would."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.utils import timezone

from core.money import to_dollars
from fleet import catalogue, quotes, specs
from fleet.cloud import LINUX, TypeSpec
from fleet.launching import requests
from fleet.launching.preview import Preview
from fleet.models import Market
from fleet.models.instances import PriceNote, PriceSource
from fleet.pricing.book import PriceBook, from_catalogue
from fleet.pricing.tariffs import Quote
from training.models import Pool
from training.planning.offers import Stocktake, usual_profile
from training.planning.presets import PRESETS, Preset
from training.pools import growing

HOURS_A_MONTH = 730


@dataclass(frozen=True)
class PricedPreset:
    """Its figures are those of its first choice."""

    preset: Preset
    spec: TypeSpec
    region: str
    quote: Quote
    hourly_rate: Decimal | None
    spot_hourly_rate: Decimal | None

    @property
    def source(self) -> str:
        return PriceSource(self.quote.source).label

    @property
    def note(self) -> str:
        return PriceNote(self.quote.note).label if self.quote.note else ""


def presets() -> list[PricedPreset]:
    now, known = timezone.now(), specs.known()
    firsts = [preset.instance_types[0] for preset in PRESETS.values()]
    region, on_demand = _on_demand_quotes(firsts, now)
    return [
        PricedPreset(
            preset,
            known[first],
            region,
            quote,
            _dollars(offer.on_demand_micros or offer.hourly_micros),
            # Without a spot price, an offer stands at the on-demand one.
            _dollars(offer.on_demand_micros and offer.hourly_micros),
        )
        for preset, first, quote, offer in zip(
            PRESETS.values(), firsts, on_demand, Stocktake(now).presets(spot=True), strict=True
        )
    ]


def _on_demand_quotes(types: Sequence[str], now: datetime) -> tuple[str, list[Quote]]:
    """And their region. An offer does not say where its price came from."""
    if not (profile := usual_profile()):
        home = catalogue.HOME_REGION
        return home, [from_catalogue(name, home, LINUX) for name in types]
    place = (PriceBook(now), profile.account, profile.region, "")
    return profile.region, [quotes.price_now(*place, name, Market.ON_DEMAND) for name in types]


def _dollars(micros: int | None) -> Decimal | None:
    return None if micros is None else to_dollars(micros)


@dataclass(frozen=True)
class Size:
    label: str
    machines: int
    hourly_cost: Decimal | None

    @property
    def monthly_cost(self) -> Decimal | None:
        return None if self.hourly_cost is None else self.hourly_cost * HOURS_A_MONTH


@dataclass(frozen=True)
class Estimate:
    of_one: Preview | None = None
    sizes: Sequence[Size] = ()
    problem: str = ""
    """Why it could launch nothing."""


def estimate(pool: Pool) -> Estimate:
    """For a cloud pool, saved or not. Any price that is lacking is then fetched."""
    try:
        launch = growing.plan(pool, 1)
        launch.name = launch.name or "Unnamed"
        found = requests.check(launch, actor=None)
    except ValidationError as refusal:
        return Estimate(problem=" ".join(refusal.messages))
    counts = {"At its smallest": pool.min_size, "At its largest": pool.max_size}
    if pool.fixed_size is not None:
        counts = {"At its fixed size": pool.fixed_size}
    each = found.hourly_cost
    return Estimate(
        found, [Size(label, n, None if each is None else each * n) for label, n in counts.items()]
    )
