"""Prices each batch's rows, and adds them to the running sums of a delivery."""

from collections.abc import Collection, Sequence

from django.core.exceptions import ValidationError

from billing.bills.reading import kinds, limits
from billing.bills.reading.cells import PARTIES, Cells
from billing.bills.reading.columns import Layout
from billing.bills.reading.engine import Engine
from billing.bills.reading.kinds import Rule
from billing.bills.reading.shapes import Format
from billing.bills.reading.tags import TagReader

EXACT = "DECIMAL(38, 28)"
AMOUNTS = ("hours", "billed", "amortized", "net_billed", "net_amortized")
SUMS = ", ".join(f"sum({amount}) AS {amount}" for amount in AMOUNTS)
LINE = (
    "payer, month, first_day, account, resource, region, disk, instance_type, market, category, "
    "committed, days, team, purpose, owner"
)
# The fields that are added for each rule. A net twin stands in where it is filled.
_AMORTIZED = {
    Rule.BILLED: ["billed"],
    Rule.EFFECTIVE: ["effective"],
    Rule.RESERVED: ["reserved"],
    Rule.COVERED: ["covered"],
    Rule.UNUSED_RESERVATION: ["unused_upfront", "unused_recurring"],
    Rule.UNUSED_PLAN: ["plan_total", "plan_used"],
}
_SAMPLE = 256
"""Of a part's smallest row hashes. Two parts that share many rows share some of these."""


class Sums:
    """The tables `charges`, `reaches` and `lines`. Each row names the source that it came from."""

    def __init__(self, engine: Engine, tags: TagReader, volume_ids: Collection[str]) -> None:
        self.engine, self._tags = engine, tags
        self._made: set[str] = set()
        self._rows = self._lines = 0
        self._compact_at = limits.MOST_LINES
        engine.create("volumes", {"id": "VARCHAR"})
        engine.insert("volumes", [(volume,) for volume in set(volume_ids) if volume])

    def add(self, source: int, cells: Cells) -> None:
        self._rows += self.engine.one(f"CREATE OR REPLACE TABLE priced AS {_priced(cells.layout)}")
        if self._rows > limits.MOST_ROWS:
            raise _flood(limits.MOST_ROWS, "rows")
        self._check(cells)
        self._append(
            "charges",
            f"""SELECT {source} AS source, payer, month, provider, row_type, category, gpu, rule,
                count(*) AS count, {SUMS}, bool_and(invoiced) AS invoiced,
                bool_or(net_billed <> billed OR net_amortized <> amortized) AS netted,
                bool_or(discounted) AS discounted, bool_or(unknown) AS unknown
            FROM priced GROUP BY ALL""",
        )
        self._append(
            "reaches",
            f"""SELECT {source} AS source, payer, month, account, max(name) AS name,
                CASE WHEN category = 'usage' THEN coarseness END AS coarseness,
                min(began) AS began, max(ended) AS ended
            FROM priced GROUP BY ALL""",
        )
        self._append(
            "contents",
            f"""SELECT {source} AS source, count(*) AS count, sum(content) AS content,
                min(content, {_SAMPLE}) AS sample FROM priced""",
        )
        self._check_floods()
        if cells.layout.format != Format.OWN_EXPORT:
            self._add_lines(source, cells)

    def has(self, table: str) -> bool:
        return table in self._made

    def forget(self, source: int) -> None:
        if self.has("charges"):
            self._rows -= self.engine.one(
                f"SELECT coalesce(sum(count), 0) FROM charges WHERE source = {source}"
            )
        for table in self._made:
            self.engine.run(f"DELETE FROM {table} WHERE source = {source}")

    def content(self, source: int) -> tuple[object, set[int]]:
        """What identifies a source's rows, however they were saved, and a sample of them."""
        if not self.has("contents"):
            return None, set()
        [(count, content, sample)] = self.engine.run(
            f"SELECT sum(count), sum(content), list_sort(flatten(list(sample)))[:{_SAMPLE}] "
            f"FROM contents WHERE source = {source}"
        )
        return (count, content) if count else None, set(sample or ())

    def _append(self, table: str, query: str) -> int:
        start = f"INSERT INTO {table}" if self.has(table) else f"CREATE TABLE {table} AS"
        added: int = self.engine.one(f"{start} {query}")
        self._made.add(table)
        return added

    def _check(self, cells: Cells) -> None:
        faults = self.engine.run(
            "SELECT place, fault FROM priced WHERE fault IS NOT NULL ORDER BY place LIMIT 1"
        )
        for row, index in faults:
            _, field, cause = _faults(cells.layout)[index]
            value = self.engine.one(
                f"SELECT {cells.layout.cell(field)} FROM raw WHERE place = {row}"
            )
            if field not in cells.layout.places:
                cause = "stands for a column that the file lacks, and this row needs it."
            raise cells.fault(row, field, value, cause)

    def _check_floods(self) -> None:
        [(periods, row_types, providers, accounts)] = self.engine.run(
            """SELECT count(DISTINCT (payer, month)), count(DISTINCT row_type),
                count(DISTINCT provider),
                (SELECT count(DISTINCT (payer, month, account)) FROM reaches) FROM charges"""
        )
        for count, most, what in (
            (periods, limits.MOST_PERIODS, "billing periods (a payer's months)"),
            (row_types, limits.MOST_ROW_TYPES, "types of row"),
            (providers, limits.MOST_PERIODS, "providers"),
            (accounts, limits.MOST_ACCOUNTS, "accounts"),
        ):
            if count > most:
                raise _flood(most, what)

    def _add_lines(self, source: int, cells: Cells) -> None:
        rows = "priced JOIN raw USING (place)"
        fields = cells.read_tags(self._tags, f"{rows} WHERE gpu OR disk")
        listed = ", ".join(f"priced.{name}" for name in (*LINE.split(", ")[:-3], *AMOUNTS))
        self._lines += self._append(
            "lines",
            f"""SELECT {source} AS source, {LINE}, {SUMS} FROM (
                SELECT {listed}, team, purpose, owner FROM {rows} {_join("labels", fields)}
                WHERE gpu OR disk
            ) GROUP BY ALL""",
        )
        if self._lines > self._compact_at:
            distinct = self.engine.one(f"SELECT count(DISTINCT hash({LINE})) FROM lines")
            self.check_lines(distinct)
            self._compact_at = self._lines + limits.MOST_LINES // 2

    @staticmethod
    def check_lines(count: int) -> None:
        if count > limits.MOST_LINES:
            raise _flood(limits.MOST_LINES, "distinct days of GPU resources")


def _flood(most: int, what: str) -> ValidationError:
    return ValidationError(f"The delivery has more than {most:,} {what}, which is the limit.")


def _join(table: str, fields: Sequence[str]) -> str:
    same = " AND ".join(f"raw.{field} = {table}.of_{field}" for field in fields)
    return f"JOIN {table} ON {same or 'true'}"


def _number(layout: Layout, field: str) -> str:
    """NULL if it is too large, and 0 if it is empty. A net field falls back on its gross one."""
    otherwise = _number(layout, field[4:]) if field.startswith("net_") else f"0::{EXACT}"
    if field not in layout.places:
        return otherwise
    return f"CASE WHEN raw.{field} = '' THEN {otherwise} ELSE try_cast(raw.{field} AS {EXACT}) END"


def _amortized(layout: Layout, prefix: str) -> str:
    cases = []
    for rule, fields in _AMORTIZED.items():
        terms = (_number(layout, prefix + field) for field in fields)
        total = (" - " if rule == Rule.UNUSED_PLAN else " + ").join(terms)
        cases.append(f"WHEN '{rule}' THEN try({total})")
    return f"CASE rule {' '.join(cases)} ELSE 0::{EXACT} END"


def _faults(layout: Layout) -> list[tuple[str, str, str]]:
    """The checks that need a whole row: each one's condition, field and cause."""
    faults = [
        ("raw.billed = ''", "billed", "should hold the row's cost."),
        ("ends.moment < starts.moment", "ended", "is before the row's start."),
        (
            f"ends.moment > starts.moment + INTERVAL {limits.MOST_DAYS} DAY",
            "ended",
            f"is more than {limits.MOST_DAYS:,} days after the row's start.",
        ),
    ]
    used = {"billed": "true", "quantity": "running"}
    for rule, fields in _AMORTIZED.items():
        used |= {field: f"rule = '{rule}'" for field in fields if rule != Rule.BILLED}
        if rule in ((Rule.RESERVED, Rule.COVERED) if layout.is_cur else (Rule.EFFECTIVE,)):
            empty = f"rule = '{rule}' AND {layout.cell(fields[0])} = ''"
            faults.append((empty, fields[0], "should hold the row's amortized cost."))
    digits = len(str(limits.MOST_DOLLARS))
    for gross, applies in used.items():
        for field in layout.having(gross, f"net_{gross}"):
            large = (
                f"CASE WHEN {applies} AND strlen(raw.{field}) >= {digits} "
                f"THEN abs(raw.{field}::DOUBLE) >= {limits.MOST_DOLLARS} END"
            )
            faults.append((large, field, f"is too large. The limit is {limits.MOST_DOLLARS:,}."))
    return faults


def _priced(layout: Layout) -> str:
    """One row for each of `raw`, with nothing of the file's format left in it."""
    cell = layout.cell
    fault = " ".join(f"WHEN {when} THEN {at}" for at, (when, _, _) in enumerate(_faults(layout)))
    identity = ("item", "resource", "usage_type", "description", "tags", *layout.tag_columns)
    netted = any(field.startswith("net_") for field in layout.places)
    # Some hours of grace, for a month that starts at midnight east of Greenwich.
    month = "periods.moment + INTERVAL 14 HOUR" if "period" in layout.places else "starts.moment"
    return f"""
    SELECT * EXCLUDE (net_billed, net_amortized, seconds, storage, item),
        {"if(category = 'discount', billed, net_billed)" if netted else "billed"} AS net_billed,
        {"if(category = 'discount', billed, net_amortized)" if netted else "amortized"}
            AS net_amortized,
        storage AND resource IN (FROM volumes) AS disk,
        began::DATE AS first_day,
        greatest((ended - INTERVAL 1 MICROSECOND)::DATE - began::DATE + 1, 1) AS days,
        CASE WHEN seconds BETWEEN 1 AND 3600 THEN 0 WHEN seconds BETWEEN 1 AND 90000 THEN 1
            ELSE 2 END AS coarseness,
        hash(item, payer, month, account, began, ended, row_type, billed) AS content
    FROM (
        SELECT place, parties.payer, parties.account, name, parties.provider,
            kinds.row_type, category, rule, gpu, storage, committed AND gpu AS committed,
            instance_type, market, kinds.region,
            date_trunc('month', {month})::DATE AS month,
            starts.moment AS began, ends.moment AS ended,
            greatest(grains.seconds, date_diff('second', starts.moment, ends.moment)) AS seconds,
            CASE WHEN gpu OR storage THEN {_bare_id(cell("resource"))} ELSE '' END AS resource,
            trim({cell("invoice")}) <> '' AS invoiced,
            regexp_matches({cell("discount")}, '[1-9]') AS discounted,
            rule = '{Rule.UNUSED_RESERVATION}'
                AND {cell("unused_upfront")} = '' AND {cell("unused_recurring")} = ''
                OR rule = '{Rule.UNUSED_PLAN}'
                AND ({cell("plan_total")} = '' OR {cell("plan_used")} = '') AS unknown,
            hash({", ".join(map(cell, identity))}) AS item,
            CASE WHEN running THEN {_number(layout, "quantity")} ELSE 0::{EXACT} END AS hours,
            {_number(layout, "billed")} AS billed,
            {_amortized(layout, "")} AS amortized,
            {_number(layout, "net_billed") if netted else "NULL"} AS net_billed,
            {_amortized(layout, "net_") if netted else "NULL"} AS net_amortized,
            CASE {fault} END AS fault
        FROM raw
        {_join("parties", layout.having(*PARTIES))}
        {_join("kinds", layout.having(*kinds.FIELDS))}
        {_join("grains", layout.having("grain"))}
        JOIN moments AS starts ON raw.began = starts.written
        JOIN moments AS ends ON raw.ended = ends.written
        {"JOIN moments AS periods ON raw.period = periods.written" * ("period" in layout.places)}
    )"""


def _bare_id(cell: str) -> str:
    """arn:aws:ec2:us-east-1:111122223333:instance/i-0abc is i-0abc."""
    return rf"""CASE WHEN regexp_full_match({cell}, '[a-z0-9-]{{0,500}}') THEN {cell}
        ELSE left(regexp_replace(
            trim(regexp_replace({cell}, '[\x00-\x1f]', '', 'g')), '^arn:.*[/:]', ''
        ), 500) END"""
