"""Sum the stored ledger again, by day with a count of its rows, and by month."""

from typing import Any

from django.db import migrations

DIMENSIONS = "team_id, purpose, owner, account, region, instance_type, market, kind, billed"
AMOUNTS = ("busy_micros", "idle_micros", "unmeasured_micros", "unpriced_seconds")
MONTH = {"sqlite": "date(day, 'start of month')", "postgresql": "date_trunc('month', day)::date"}


def fill(apps: Any, schema_editor: Any) -> None:
    columns = f'day, {DIMENSIONS}, {", ".join(AMOUNTS)}, "rows"'
    sums = ", ".join(f"SUM({amount})" for amount in AMOUNTS)
    month = MONTH[schema_editor.connection.vendor]
    schema_editor.execute("DELETE FROM billing_dailyspend")
    schema_editor.execute(
        f"INSERT INTO billing_dailyspend ({columns}) "
        f"SELECT day, {DIMENSIONS}, {sums}, COUNT(*) FROM billing_ledgerrow "
        f"WHERE counts AND accrues_from IS NULL GROUP BY day, {DIMENSIONS}"
    )
    schema_editor.execute("DELETE FROM billing_monthlyspend")
    schema_editor.execute(
        f"INSERT INTO billing_monthlyspend ({columns}) "
        f'SELECT {month}, {DIMENSIONS}, {sums}, SUM("rows") FROM billing_dailyspend '
        f"GROUP BY {month}, {DIMENSIONS}"
    )


class Migration(migrations.Migration):
    dependencies = [("billing", "0006_monthly_spend")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
