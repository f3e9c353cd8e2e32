from typing import Any

from django.db import migrations


def expect_many_runs(apps: Any, schema_editor: Any) -> None:
    """From a sample, PostgreSQL counts far too few. It would then read every run's rows to find a
    few runs' costs."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("ALTER TABLE billing_ledgerrow ALTER run SET (n_distinct = -0.05)")


class Migration(migrations.Migration):
    dependencies = [("billing", "0008_index_runs_and_statements")]

    operations = [migrations.RunPython(expect_many_runs, migrations.RunPython.noop)]
