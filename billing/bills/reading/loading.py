"""From a file's rows to the table `raw`, a batch at a time, as text and with their row numbers.

Working in batches keeps memory flat, and lets a fault be found without reading the rest.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import Protocol

from billing.bills.reading import limits
from billing.bills.reading.columns import Layout, is_bill
from billing.bills.reading.cost_explorer import is_cost_explorer
from billing.bills.reading.engine import Engine, literally
from billing.bills.reading.refusals import size
from billing.bills.reading.sources import Source
from billing.tables import delimited, workbook
from billing.tables.delimited import Header
from billing.tables.text import BadTable, Uncalculated, shown

BATCH_ROWS = 100_000
BLOCK_BYTES = 64 * 2**20
_NOT_A_BILL = (
    "It is not a bill that can be read: no header of a Cost and Usage Report, a FOCUS export "
    "or a Cost Explorer download was found."
)
Rows = Iterator[tuple[int, list[str]]]


class Table(Protocol):
    header: Header
    point_is_usual: bool

    def load(self, layout: Layout) -> Iterator[int]:
        """Adds rows to `raw` in steps, and gives the number that each step added."""

    def rows(self) -> Rows:
        """All its columns, for a small table."""


def batches(engine: Engine, table: Table, layout: Layout) -> Iterator[None]:
    """Stops each time that `raw` holds the next batch."""
    columns = {"place": "BIGINT"} | dict.fromkeys(layout.places, "VARCHAR")
    engine.create("raw", columns)
    held = 0
    for added in table.load(layout):
        held += added
        if held >= BATCH_ROWS:
            yield
            engine.create("raw", columns)
            held = 0
    if held:
        yield


@contextmanager
def open_table(engine: Engine, source: Source) -> Iterator[Table | None]:
    """None stands for a manifest, which is often sent along with the parts."""
    with closing(source.pieces()) as pieces:
        start = next(pieces, b"")
        if start.startswith(b"PAR1"):
            yield _Parquet(engine, source, _seekable(engine, source))
        elif start.startswith(b"PK\x03\x04"):
            with (
                _seekable(engine, source).open("rb") as file,
                workbook.open_table(
                    file, _is_header, most_unpacked=limits.MOST_WORKBOOK_BYTES
                ) as found,
            ):
                if not found:
                    raise BadTable(_NOT_A_BILL)
                yield _Workbook(engine, *found)
        else:
            text = delimited.without_mark(chain([start], pieces))
            start = next(text, b"")
            if header := delimited.find_header(start, _is_header):
                with closing(_blocks(engine, chain([start[header.end :]], text))) as blocks:
                    yield _Delimited(engine, header, blocks)
            elif re.match(rb'\s*\{.*"(assemblyId|executionId|reportKeys|dataFiles)"', start, re.S):
                yield None
            else:
                raise BadTable(_NOT_A_BILL if start.strip() else "It is empty.")


def _is_header(names: Sequence[str]) -> bool:
    return is_bill(names) or is_cost_explorer(names)


def _seekable(engine: Engine, source: Source) -> Path:
    return source.as_file(engine.folder / "unpacked", engine.pulse)


def _insert(engine: Engine, layout: Layout, rows: Iterable[tuple[int, list[str]]]) -> Iterator[int]:
    held: list[list[object]] = []
    weight = 0
    for row, cells in rows:
        kept = ["" if cells[at] == "NULL" else str(cells[at]) for at in layout.places.values()]
        held.append([row, *kept])
        weight += sum(map(len, kept)) + 100
        if weight > 2**20:
            engine.insert("raw", held)
            yield len(held)
            held, weight = [], 0
    engine.insert("raw", held)
    yield len(held)


@dataclass(frozen=True)
class _Block:
    """Whole lines, in a file that a later block will overwrite."""

    path: Path
    lines: int
    size: int


def _blocks(engine: Engine, pieces: Iterator[bytes]) -> Generator[_Block, None, None]:
    """The next block is unpacked on another thread while this one is parsed."""
    rest = b""

    def write(path: Path) -> _Block | None:
        nonlocal rest
        lines = 0
        path.unlink(missing_ok=True)  # ext4 would flush a file that is truncated and rewritten
        with path.open("wb") as file:
            for piece in pieces:
                # A CR at the very end may be half of a CRLF.
                end = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1
                if end:
                    file.writelines([rest, memoryview(piece)[:end]])
                    lines += piece.count(b"\n")
                rest = piece[end:] if end else rest + piece
                if len(rest) > limits.MOST_ROW_BYTES:
                    raise BadTable(f"A row is past the limit of {size(limits.MOST_ROW_BYTES)}.")
                if file.tell() >= BLOCK_BYTES or lines >= BATCH_ROWS:
                    return _Block(path, lines, file.tell())
            file.write(rest)
            lines, rest = lines + bool(rest), b""
            return _Block(path, lines, file.tell()) if file.tell() else None

    turns = cycle(partial(write, engine.folder / f"block{turn}.csv") for turn in (0, 1))
    coming = engine.start(next(turns))
    try:
        while block := engine.finish(coming):
            coming = engine.start(next(turns))
            yield block
    finally:
        wait([coming])


class _Delimited:
    """DuckDB parses the blocks that are plain. The csv module takes the rest, and names faults."""

    def __init__(self, engine: Engine, header: Header, blocks: Iterator[_Block]) -> None:
        self.header, self.point_is_usual = header, header.separator == ","
        self._engine, self._blocks, self._row = engine, blocks, header.row
        self._empty_rows = 0

    def load(self, layout: Layout) -> Iterator[int]:
        for block in self._blocks:
            if not self.header.padded and self._load_plain(block, layout):
                self._row += block.lines
                yield block.lines
            else:
                yield from _insert(self._engine, layout, self._rows_from(block))

    def rows(self) -> Rows:
        for block in self._blocks:
            yield from self._rows_from(block)

    def _load_plain(self, block: _Block, layout: Layout) -> bool:
        cells = ", ".join(f"coalesce(c{place}, '')" for place in layout.places.values())
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(self.header.names)))
        try:
            added = self._engine.one(
                f"""INSERT INTO raw SELECT {self._row} + row_number() OVER (), {cells}
                FROM read_csv(?, columns = {{{columns}}}, delim = ?, quote = '"', escape = '"',
                    header = false, auto_detect = false, strict_mode = true, parallel = false,
                    compression = 'none', hive_partitioning = false, nullstr = 'NULL',
                    max_line_size = {limits.MOST_ROW_BYTES}, buffer_size = {4 * 2**20})""",
                literally(block.path),
                self.header.separator,
            )
        except self._engine.Error:
            return False
        if added != block.lines:  # empty lines, or line breaks in cells: the numbers are off
            self._engine.run(f"DELETE FROM raw WHERE place > {self._row}")
        return bool(added == block.lines)

    def _rows_from(self, block: _Block) -> Rows:
        """To the end of the block, or of a later one if a quoted cell runs over."""
        left = 0

        def lines(block: _Block | None) -> Iterator[bytes]:
            nonlocal left
            while block:
                left = block.size
                # Only text files know all three line ends, and Latin-1 changes no byte.
                with block.path.open(encoding="latin-1", newline="") as file:
                    for line in file:
                        left -= len(line)
                        yield line.encode("latin-1")
                block = next(self._blocks, None)

        width = self.header.width
        for row, cells in delimited.records(lines(block), self.header, self._row):
            self._row = row
            self._engine.pulse()
            if not cells or delimited.is_blank(cells):
                self._empty_rows += 1
                if self._empty_rows > limits.MOST_EMPTY_ROWS:
                    raise BadTable(
                        f"It is past the limit of {limits.MOST_EMPTY_ROWS:,} empty rows."
                    )
            else:
                if len(cells) < width:
                    raise BadTable(
                        f"It has {len(cells)} cells, but the header has {width}. "
                        "The file may be cut short.",
                        self._row,
                    )
                if cause := delimited.too_wide(cells, self.header):
                    raise BadTable(cause, self._row)
                yield self._row, cells
            if not left:
                return


class _Workbook:
    point_is_usual = True

    def __init__(self, engine: Engine, header: Header, rows: Rows) -> None:
        self.header, self._engine, self._rows = header, engine, rows

    def load(self, layout: Layout) -> Iterator[int]:
        return _insert(self._engine, layout, self._checked(layout.places.values()))

    def rows(self) -> Rows:
        return self._checked(range(len(self.header.names)))

    def _checked(self, places: Iterable[int]) -> Rows:
        for row, cells in self._rows:
            self._engine.pulse()
            for place in places:
                if isinstance(cells[place], Uncalculated):
                    where = f"In column {self.header.names[place][:100]}, {shown(cells[place])}"
                    raise BadTable(f"{where} {Uncalculated.CAUSE}", row)
            if not delimited.is_blank(cells):
                yield row, cells


class _Parquet:
    point_is_usual = True
    _FILE = "read_parquet(?, hive_partitioning = false, binary_as_string = true)"

    def __init__(self, engine: Engine, source: Source, path: Path) -> None:
        self._engine, self._source = engine, source
        link = engine.folder / "part.parquet"  # so that DuckDB never sees the user's name for it
        link.unlink(missing_ok=True)
        link.symlink_to(path.resolve())
        self._path = literally(link)
        with self._damage_named():
            self._count = engine.one("SELECT num_rows FROM parquet_file_metadata(?)", self._path)
            unpacked = engine.one(
                "SELECT coalesce(sum(total_uncompressed_size), 0) FROM parquet_metadata(?)",
                self._path,
            )
            described = engine.run(f"DESCRIBE FROM {self._FILE}", self._path)
        source.count_unpacked(unpacked, stored=unpacked)  # a column may pack to nearly nothing
        source.done = 0
        if self._count > limits.MOST_ROWS:
            raise BadTable(f"It has more than {limits.MOST_ROWS:,} rows, which is the limit.")
        self.header = Header([column[0] for column in described], row=0)
        self._types = [column[1] for column in described]
        if not is_bill(self.header.names):
            raise BadTable(_NOT_A_BILL)

    def load(self, layout: Layout) -> Iterator[int]:
        cells = ", ".join(self._as_text(place) for place in layout.places.values())
        for start in range(0, self._count, BATCH_ROWS):
            with self._damage_named():
                added = self._engine.one(
                    f"""INSERT INTO raw SELECT file_row_number + 1, {cells} FROM {self._FILE}
                    WHERE file_row_number >= {start} AND file_row_number < {start + BATCH_ROWS}""",
                    self._path,
                )
            if added != min(BATCH_ROWS, self._count - start):
                raise BadTable("The Parquet file does not have the rows that it declares.")
            self._source.done = (start + added) / self._count
            yield added

    def rows(self) -> Rows:
        raise BadTable(_NOT_A_BILL)

    def _as_text(self, place: int) -> str:
        """A double becomes its shortest text, which is the decimal that AWS meant."""
        cell, kind = f"#{place + 1}", self._types[place]
        if kind.startswith(("MAP", "STRUCT")) or kind.endswith("]"):
            cell = f"to_json({cell})"
        elif kind.endswith("WITH TIME ZONE"):
            cell = f"make_timestamp(epoch_us({cell}))"
        return f"coalesce(nullif({cell}::VARCHAR, 'NULL'), '')"

    @contextmanager
    def _damage_named(self) -> Iterator[None]:
        try:
            yield
        except self._engine.OutOfMemory:
            raise
        except (self._engine.Error, UnicodeError) as error:
            raise BadTable(
                "The Parquet file is damaged or cut short. Download it again."
            ) from error
