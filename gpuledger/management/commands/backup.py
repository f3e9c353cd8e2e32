import signal
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import DatabaseError
from django.template.defaultfilters import filesizeformat

from gpuledger.backup import keys, saving
from gpuledger.backup.archive import BackupError


class Command(BaseCommand):
    help = "Write the database and both keys to one file. The server may keep running."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, metavar="FILE")

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its draft is removed
        try:
            manifest = saving.save(file)
        except BackupError as error:
            raise CommandError(error) from None
        except DatabaseError as error:
            raise CommandError(f"Cannot use the database: {error}") from error
        self.stdout.write(
            f"Wrote {file}: {manifest.rows:,} rows in {filesizeformat(file.stat().st_size)}.\n"
            f"It holds the keys from {' and '.join(map(keys.source, manifest.keys))}, "
            "so keep it private."
        )
