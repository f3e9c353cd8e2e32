"""What kind of charge a row is, whether it is for GPUs, and how it is amortized."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from billing.bills.reading.regions import aws_region
from billing.bills.reading.shapes import GPU_TYPE, Category
from billing.tables.text import key


class Rule(StrEnum):
    """Where a row's amortized cost comes from."""

    BILLED = "billed"
    NOTHING = "nothing"
    RESERVED = "reserved"
    UNUSED_RESERVATION = "unused_reservation"
    COVERED = "covered"
    UNUSED_PLAN = "unused_plan"
    EFFECTIVE = "effective"


class Kind(NamedTuple):
    row_type: str
    category: Category
    rule: Rule
    gpu: bool = False
    storage: bool = False
    """It is a disk's cost if its resource is a known volume."""
    running: bool = False
    committed: bool = False
    instance_type: str = ""
    market: str = ""
    region: str = ""


FIELDS = (
    *("row_type", "usage_type", "description", "provider", "product", "region", "zone"),
    *("pricing", "commitment", "commitment_status", "own_kind"),
)
"""All that decides a row's kind."""
Row = Mapping[str, str]

_CUR_TYPES = {
    "Usage": (Category.USAGE, Rule.BILLED),
    "DiscountedUsage": (Category.USAGE, Rule.RESERVED),
    "SavingsPlanCoveredUsage": (Category.USAGE, Rule.COVERED),
    "RIFee": (Category.COMMITMENT, Rule.UNUSED_RESERVATION),
    "SavingsPlanNegation": (Category.COMMITMENT, Rule.NOTHING),
    "SavingsPlanUpfrontFee": (Category.COMMITMENT, Rule.NOTHING),
    "SavingsPlanRecurringFee": (Category.COMMITMENT, Rule.UNUSED_PLAN),
    "Fee": (Category.OTHER, Rule.BILLED),
    "FlatRateSubscription": (Category.OTHER, Rule.BILLED),
    "Credit": (Category.CREDIT, Rule.BILLED),
    "Refund": (Category.CREDIT, Rule.BILLED),
    "Tax": (Category.TAX, Rule.BILLED),
} | {
    f"{name}Discount": (Category.DISCOUNT, Rule.BILLED)
    for name in ("", "Edp", "PrivateRate", "Bundled", "Distributor", "Spp", "RiVolume")
}
_FOCUS_TYPES = {
    "Usage": Category.USAGE,
    "Purchase": Category.OTHER,
    "Adjustment": Category.OTHER,
    "Credit": Category.CREDIT,
    "Refund": Category.CREDIT,
    "Tax": Category.TAX,
}
KNOWN_TYPES = {key(name): name for name in (*_CUR_TYPES, *_FOCUS_TYPES)}

_GPU_USAGE = re.compile(
    r"(?:(?:^|-)(?P<use>boxusage|spotusage|dedicatedusage|heavyusage|unusedbox|unusedded"
    rf"|capacityblockfee):|[:-](?P<ml>ml\.))(?P<type>{GPU_TYPE})$"
)
_GPU_DESCRIPTION = re.compile(
    rf"(?:^| )(?:({GPU_TYPE}) (?:instance hour|.*spot instance-hour|reserved instance applied)"
    rf"|(ml\.{GPU_TYPE})\b)"
)
_AZURE_GPU = re.compile(
    r"Virtual Machines N[CDVG](?:.*? - (N.*?)(?: Spot| Low Priority)?(?: - |$))?"
)
_NVIDIA_GPU = re.compile(r"(nvidia .*?) ?gpu", re.IGNORECASE)
_VOLUME = re.compile(r"(?:^|-)ebs:volume")
_LONGEST = 500
"""Of the text that is searched. Real descriptions are shorter, and patterns are slow on a flood."""


def is_aws(provider: str) -> bool:
    return key(provider) == "aws" or key(provider).startswith("amazonwebservices")


def _row_type(row: Row) -> str:
    return KNOWN_TYPES.get(key(row["row_type"]), row["row_type"][:100])


def of_cur(row: Row) -> Kind:
    name = _row_type(row)
    other = Category.DISCOUNT if key(name).endswith("discount") else Category.OTHER
    category, rule = _CUR_TYPES.get(name, (other, Rule.BILLED))
    if name == "Fee" and row["commitment"]:
        category, rule = Category.COMMITMENT, Rule.NOTHING
    if name == "Refund" and key(row["product"]) == "computesavingsplans":
        rule = Rule.NOTHING
    kind = Kind(name, category, rule, committed=rule in (Rule.RESERVED, Rule.COVERED))
    return _by_usage_type(kind, row)


def gpu_usage_type(usage_type: str) -> re.Match[str] | None:
    return _GPU_USAGE.search(usage_type[:_LONGEST].lower())


def _by_usage_type(kind: Kind, row: Row) -> Kind:
    usage_type = row["usage_type"].lower()
    if re.search(r"(?:^|-)(?:unusedbox|unusedded|capacityblockfee):", usage_type) and (
        kind.category in (Category.USAGE, Category.OTHER)
    ):
        kind = kind._replace(category=Category.COMMITMENT)
    if match := gpu_usage_type(usage_type):
        market = "spot" if "spot" in usage_type else "on_demand"
        kind = kind._replace(
            gpu=True,
            running=kind.category == Category.USAGE,
            instance_type=(match["ml"] or "") + match["type"][:200],
            market="capacity_block" if match["use"] == "capacityblockfee" else market,
        )
    elif _VOLUME.search(usage_type):
        kind = kind._replace(storage=True)
    else:
        return kind
    return kind._replace(region=aws_region(row["region"], row["zone"], row["usage_type"])[:40])


def _focus_charge(row: Row) -> Kind:
    name = _row_type(row)
    category = _FOCUS_TYPES.get(name, Category.OTHER)
    committed = bool(row["commitment"]) or key(row["pricing"]) == "committed"
    if (name == "Purchase" and committed) or (
        name == "Usage" and key(row["commitment_status"]) == "unused"
    ):
        category = Category.COMMITMENT
    return Kind(name, category, Rule.EFFECTIVE, committed=committed and category == Category.USAGE)


def of_own_export(row: Row) -> Kind:
    return _focus_charge(row)._replace(gpu=key(row["own_kind"]) != "disk")


def of_focus(row: Row) -> Kind:
    kind, description = _focus_charge(row), row["description"][:_LONGEST]
    aws = is_aws(row["provider"])
    if aws and ":" in row["usage_type"]:
        return _by_usage_type(kind, row)
    region = aws_region(row["region"], row["zone"], "") if aws else row["region"]
    words, running = description.lower(), True
    if aws and (match := _GPU_DESCRIPTION.search(words)):
        instance_type = match[1] or match[2]
        running = " reservation " not in words  # its hours are on the instance's own rows
        if "unused reservation" in words and kind.category == Category.USAGE:
            kind = kind._replace(category=Category.COMMITMENT)
    elif not aws and (match := _AZURE_GPU.search(description) or _NVIDIA_GPU.search(description)):
        instance_type = match[1] or ""
    elif aws and "snapshot" not in words:
        return kind._replace(storage=True, region=region[:40])
    else:
        return kind
    spot = key(row["pricing"]) == "dynamic" or re.search(r"spot|preemptible|low priority", words)
    return kind._replace(
        gpu=True,
        running=running and kind.category == Category.USAGE,
        instance_type=instance_type[:220],
        market="spot" if spot else "on_demand",
        region=region[:40],
    )
