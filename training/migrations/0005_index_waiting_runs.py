from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("training", "0004_scheduling")]

    operations = [
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("waiting_since", None), _negated=True),
                fields=["id"],
                name="waiting_runs",
            ),
        ),
    ]
