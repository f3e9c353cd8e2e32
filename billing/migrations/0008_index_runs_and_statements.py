from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("billing", "0007_fill_monthly_spend")]

    operations = [
        migrations.AddIndex(
            model_name="ledgerrow",
            index=models.Index(
                condition=models.Q(("run", ""), _negated=True), fields=["day"], name="rows_of_runs"
            ),
        ),
        migrations.AddIndex(
            model_name="statementline",
            index=models.Index(
                fields=["usage_month", "team", "purpose", "owner", "closed_month", "micros"],
                name="charged_by_payer",
            ),
        ),
    ]
