"""The best price of many instance types at once, for comparing them."""

from collections.abc import Collection, Iterator

from django.db.models import Max, OuterRef, Subquery
from django.utils import timezone

from fleet import interruptions, quotes
from fleet.cloud import LINUX, TypeSpec
from fleet.models import CloudAccount, Market, Price, PriceKind
from fleet.models.instances import PriceNote
from fleet.pricing.book import PriceBook
from fleet.quotes import Offer


def offers(
    account: CloudAccount, regions: Collection[str], types: Collection[TypeSpec]
) -> Iterator[Offer]:
    """In each region, on-demand and the cheapest spot zone, as the meter would charge them."""
    prices = _in_force(account, regions, [spec.name for spec in types])
    book, records = PriceBook.of_moment(timezone.now(), prices), interruptions.records(account)
    spot = sorted((p for p in prices if p.kind == PriceKind.SPOT), key=lambda p: (p.amount, p.zone))
    zones = {(price.region, price.sku): price.zone for price in reversed(spot)}
    for region in regions:
        for spec in types:
            full = quotes.price_now(book, account, region, "", spec.name, Market.ON_DEMAND)
            # Another region's price is no sign that the type is sold in this one.
            if full.micros is not None and full.note != PriceNote.OTHER_REGION:
                yield Offer(account, region, "", spec, Market.ON_DEMAND, full, full, None)
            if zone := zones.get((region, spec.name)):
                quote = quotes.price_now(book, account, region, zone, spec.name, Market.SPOT)
                seen = records.get((spec.name, zone))
                yield Offer(account, region, zone, spec, Market.SPOT, quote, full, None, seen)


def _in_force(account: CloudAccount, regions: Collection[str], names: list[str]) -> list[Price]:
    product = ("region", "sku", "kind", "zone")
    known = Price.objects.filter(account=account, platform=LINUX, since__lte=timezone.now())
    same = known.filter(**{name: OuterRef(name) for name in product})
    newest = known.filter(region__in=regions, sku__in=names).values(*product).annotate(Max("since"))
    ids = newest.annotate(row=Subquery(same.order_by("-since").values("pk")[:1]))
    return list(Price.objects.filter(pk__in=[found["row"] for found in ids]))
