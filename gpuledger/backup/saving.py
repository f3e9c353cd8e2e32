"""Making a backup. It only reads, so it also suits a database that has yet to be upgraded."""

from pathlib import Path

from django.db import connection
from django.utils import timezone

from core.snapshots import snapshot
from gpuledger.backup import archive, keys, rows, schema
from gpuledger.backup.archive import BackupError, Manifest, Table
from gpuledger_agent import __version__


def save(path: Path) -> Manifest:
    database = connection.settings_dict["NAME"]
    nothing = BackupError(
        f"There is no installation in {database}. "
        "Give this command the server's GPULEDGER_HOME and DATABASE_URL."
    )
    if connection.vendor == "sqlite" and not Path(database).exists():
        raise nothing  # and connecting would make one
    with archive.writing(path) as writer, snapshot():
        manifest = Manifest(__version__, timezone.now(), schema.applied(), keys.in_use(), {})
        if not manifest.migrations:
            raise nothing
        if newer := schema.first_unknown(manifest.migrations):
            raise BackupError(
                f"The database is from a newer release, which has the migration {newer}. "
                "Back it up with that release."
            )
        tables = schema.tables_after(manifest.migrations)
        rows.keep_unaltered(tables)
        for name, model in sorted(tables.items()):
            count = writer.add_table(name, rows.read(model))
            manifest.tables[name] = Table(rows.columns(model), count, rows.last_id(model))
        writer.finish(manifest)
    return manifest
