"""Looking into a running installation's database, beside the server."""

import sqlite3
import time
from typing import Any

import psycopg
import redis

from benchmarks.load.usage import family
from fleet.telemetry import packing
from tests.support.server import Server

_DAY_MS = 86_400_000


class Store:
    def __init__(self, server: Server) -> None:
        self._server, self._url = server, server.env.get("DATABASE_URL")
        self._connection: Any = (
            psycopg.connect(self._url, autocommit=True)
            if self._url
            else sqlite3.connect(
                server.home / "gpuledger.sqlite3", 60, isolation_level=None, check_same_thread=False
            )
        )

    def rows(self, query: str) -> list[Any]:
        return self._connection.execute(query).fetchall()

    def count(self, rows: str) -> int:
        return self.rows(f"SELECT count(*) FROM {rows}")[0][0]

    def chunks_after(self, last_id: int) -> list[tuple[int, int, int]]:
        return self.rows(
            f"SELECT id, host_id, first_ms FROM fleet_samplechunk WHERE id > {last_id} ORDER BY id"
        )

    def add_expired_copy(self, days_ago: int) -> None:
        """Of the last day's samples, for retention to delete."""
        shift = days_ago * _DAY_MS
        self._connection.execute(
            "INSERT INTO fleet_samplechunk (host_id, first_ms, last_ms, data) "
            f"SELECT host_id, first_ms - {shift}, last_ms - {shift}, data FROM fleet_samplechunk "
            f"WHERE first_ms > {_a_day_ago()} ORDER BY id"
        )

    def expired(self) -> int:
        return self.count(f"fleet_samplechunk WHERE first_ms < {_a_day_ago()}")

    def samples(self) -> int:
        """Of GPUs, stored raw and not expired."""
        chunks = self.rows(f"SELECT data FROM fleet_samplechunk WHERE first_ms > {_a_day_ago()}")
        return sum(
            len(series[0])
            for (data,) in chunks
            for device, series in packing.unpack_samples(data)[1].items()
            if device != packing.HOST
        )

    def rolled_up(self, table: str) -> int:
        return sum(
            summaries[0][0]
            for (data,) in self.rows(f"SELECT data FROM {table}")
            for device, summaries in packing.unpack_summaries(data).items()
            if device != packing.HOST and summaries[0]
        )

    def raw_bytes(self) -> int:
        """Every page that holds samples, and the indexes. Pages that retention freed are reused."""
        if self._url:
            return self.rows(
                "SELECT count(DISTINCT (ctid::text::point)[0]) * 8192"
                " + pg_total_relation_size('fleet_samplechunk')"
                " - pg_relation_size('fleet_samplechunk') FROM fleet_samplechunk"
            )[0][0]
        return self.rows(
            "SELECT sum(pgsize) FROM dbstat WHERE name IN "
            "(SELECT name FROM sqlite_master WHERE tbl_name = 'fleet_samplechunk')"
        )[0][0]

    def processes(self) -> list[tuple[str, int]]:
        """All that works for it: PostgreSQL's background processes and Redis too."""
        server = self._server
        found = family("web", server.web.popen.pid)
        if self._url:
            found += family("workers", server.worker.popen.pid)
            found += family("workers", server.beat.popen.pid)
            backends = self.rows(
                "SELECT pid FROM pg_stat_activity "
                "WHERE (datname IS NULL OR datname = current_database()) "
                "AND pid <> pg_backend_pid()"
            )
            found += [("PostgreSQL", pid) for (pid,) in backends]
            with redis.Redis.from_url(server.env["REDIS_URL"]) as client:
                found.append(("Redis", client.info("server")["process_id"]))
        return found


def _a_day_ago() -> int:
    return round(time.time() * 1000) - _DAY_MS
