from typing import Any

from django.db import migrations

# Every report rewrites these rows. With room on the same page, PostgreSQL leaves their indexes
# alone and needs no vacuum to reuse the space.
TABLES = ("fleet_gpu", "fleet_host")


def leave_room(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        for table in TABLES:
            schema_editor.execute(f"ALTER TABLE {table} SET (fillfactor = 40)")


class Migration(migrations.Migration):
    dependencies = [("fleet", "0005_index_allocations")]

    operations = [migrations.RunPython(leave_room, migrations.RunPython.noop)]
