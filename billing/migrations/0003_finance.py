import datetime

import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import core.money
import fleet.models.accounts


class Migration(migrations.Migration):
    dependencies = [
        ("billing", "0002_index_runs"),
        ("core", "0002_finance"),
        ("fleet", "0003_finance"),
    ]
    operations = [
        migrations.RemoveConstraint(model_name="budgetalert", name="one_alert"),
        migrations.AddField(
            model_name="budget",
            name="forecast_alert",
            field=models.BooleanField(
                default=False,
                help_text="Once a month, as soon as the month is forecast to end above the amount.",
                verbose_name="alert when the forecast passes it",
            ),
        ),
        migrations.AddField(
            model_name="budgetalert",
            name="forecast",
            field=core.money.DollarField(
                help_text="The month's end, as it was forecast then.", null=True
            ),
        ),
        migrations.AddField(
            model_name="budgetalert",
            name="kind",
            field=models.CharField(
                choices=[("spend", "Spend"), ("forecast", "Forecast")],
                default="spend",
                help_text="What reached the threshold.",
                max_length=10,
            ),
        ),
        migrations.AddField(
            model_name="dailyspend",
            name="account",
            field=models.CharField(
                blank=True, help_text="The cloud's own id for it.", max_length=200
            ),
        ),
        migrations.AddField(
            model_name="dailyspend",
            name="billed",
            field=models.BooleanField(default=False, help_text="From a bill, not an estimate."),
        ),
        migrations.AddField(
            model_name="dailyspend",
            name="owner",
            field=models.CharField(blank=True, max_length=100),
        ),
        migrations.AddField(
            model_name="dailyspend",
            name="region",
            field=models.CharField(blank=True, max_length=40),
        ),
        migrations.AddField(
            model_name="ledgerrow",
            name="account",
            field=models.CharField(
                blank=True, help_text="The cloud's own id for it.", max_length=200
            ),
        ),
        migrations.AddField(
            model_name="ledgerrow",
            name="billed",
            field=models.BooleanField(default=False, help_text="From a bill, not an estimate."),
        ),
        migrations.AddField(
            model_name="ledgerrow",
            name="counts",
            field=models.BooleanField(
                default=True,
                help_text="Not an estimate that a bill covers, nor a bill that is not live.",
            ),
        ),
        migrations.AddField(
            model_name="ledgerrow", name="region", field=models.CharField(blank=True, max_length=40)
        ),
        migrations.AddField(
            model_name="ledgerrow",
            name="stopped",
            field=models.BooleanField(
                default=False, help_text="A disk, while its machine was stopped."
            ),
        ),
        migrations.AddField(
            model_name="usageentry",
            name="import_key",
            field=models.CharField(
                blank=True,
                editable=False,
                help_text="A digest of the row that it was read from, so that no row is imported twice.",
                max_length=64,
                null=True,
                unique=True,
            ),
        ),
        migrations.AlterField(
            model_name="budget",
            name="enforce",
            field=models.BooleanField(
                default=False,
                help_text="Hold back new launches and runs that it has no room for. Nothing is stopped.",
            ),
        ),
        migrations.AlterField(
            model_name="ledgerrow",
            name="price_source",
            field=models.CharField(
                choices=[
                    ("live", "AWS"),
                    ("catalogue", "Bundled catalogue"),
                    ("entered", "Entered"),
                    ("billed", "Billed"),
                    ("unpriced", "Unpriced"),
                ],
                max_length=20,
            ),
        ),
        migrations.AddConstraint(
            model_name="budgetalert",
            constraint=models.UniqueConstraint(
                fields=("budget", "month", "kind", "threshold", "amount"), name="one_alert"
            ),
        ),
        migrations.CreateModel(
            name="BillExport",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "due_at",
                    models.DateTimeField(
                        db_index=True,
                        default=django.utils.timezone.now,
                        editable=False,
                        help_text="Empty when done.",
                        null=True,
                    ),
                ),
                ("lease", models.UUIDField(editable=False, null=True)),
                (
                    "leased_until",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                (
                    "location",
                    models.CharField(
                        help_text="The export's own folder: s3://bucket/prefix/export-name.",
                        max_length=1000,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            ),
                            django.core.validators.RegexValidator(
                                "^s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?\\Z",
                                "Give an address such as s3://bucket/prefix/export-name.",
                            ),
                        ],
                    ),
                ),
                (
                    "region",
                    models.CharField(
                        default="us-east-1",
                        help_text="The bucket's.",
                        max_length=40,
                        validators=[fleet.models.accounts.validate_region],
                    ),
                ),
                ("checked_at", models.DateTimeField(editable=False, null=True)),
                ("error", models.TextField(blank=True, editable=False)),
                (
                    "account",
                    models.ForeignKey(
                        help_text="Its credentials must be allowed to read the export.",
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleet.cloudaccount",
                    ),
                ),
            ],
            options={"ordering": ["location"]},
        ),
        migrations.CreateModel(
            name="BillAssignment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("account", models.CharField(blank=True, max_length=200)),
                ("instance_type", models.CharField(blank=True, max_length=220)),
                (
                    "since",
                    models.DateField(
                        validators=[
                            django.core.validators.MinValueValidator(datetime.date(2000, 1, 1))
                        ]
                    ),
                ),
                (
                    "purpose",
                    models.CharField(
                        blank=True,
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            )
                        ],
                    ),
                ),
                (
                    "owner",
                    models.CharField(
                        blank=True,
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            )
                        ],
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.team",
                    ),
                ),
            ],
            options={"ordering": ["id"]},
        ),
        migrations.CreateModel(
            name="ClosedMonth",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "month",
                    models.DateField(
                        error_messages={"unique": "That month is closed already."},
                        help_text="Its first day. What changes later posts as adjustments in the next open month.",
                        unique=True,
                        validators=[
                            django.core.validators.MinValueValidator(datetime.date(2000, 1, 1))
                        ],
                    ),
                ),
                ("closed_by", models.CharField(editable=False, max_length=150)),
                (
                    "closed_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                (
                    "warnings",
                    models.JSONField(default=list, editable=False, help_text="As they stood then."),
                ),
                (
                    "can_reopen",
                    models.BooleanField(
                        default=True, editable=False, help_text="Until another month is closed."
                    ),
                ),
            ],
            options={"ordering": ["-month"]},
        ),
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[("run", "Run"), ("launch", "Launch"), ("start", "Start")],
                        max_length=10,
                    ),
                ),
                (
                    "subject_id",
                    models.BigIntegerField(
                        help_text="The id of the run, the launch or the instance."
                    ),
                ),
                ("name", models.CharField(max_length=256)),
                ("requested_by", models.CharField(max_length=150)),
                ("purpose", models.CharField(blank=True, max_length=100)),
                ("held_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "told",
                    models.BooleanField(
                        default=False, help_text="Finance was told of this very one."
                    ),
                ),
                ("hourly_cost", core.money.DollarField(null=True)),
                (
                    "expected_cost",
                    core.money.DollarField(
                        help_text="This month. Empty if it has no price.", null=True
                    ),
                ),
                ("over_by", core.money.DollarField(null=True)),
                ("message", models.TextField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("held", "Held"),
                            ("approved", "Approved"),
                            ("declined", "Declined"),
                            ("released", "Went ahead"),
                            ("withdrawn", "Withdrawn"),
                        ],
                        default="held",
                        max_length=10,
                    ),
                ),
                ("decided_by", models.CharField(blank=True, max_length=150)),
                ("decided_at", models.DateTimeField(null=True)),
                ("reason", models.CharField(blank=True, max_length=300)),
                (
                    "closed_at",
                    models.DateTimeField(help_text="When the request stopped waiting.", null=True),
                ),
                (
                    "budget",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="holds",
                        to="billing.budget",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.team",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("closed_at", None)),
                        fields=("kind", "subject_id"),
                        name="one_open_hold",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="IdleRule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            )
                        ],
                    ),
                ),
                (
                    "purpose",
                    models.CharField(
                        blank=True,
                        help_text="Empty means every purpose.",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            )
                        ],
                    ),
                ),
                (
                    "instance_type",
                    models.CharField(
                        blank=True,
                        help_text="A type such as g5.xlarge, or a family such as g5. Empty means every type.",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[a-z0-9-]+(\\.[a-z0-9-]+)?\\Z",
                                "Give a type such as g5.xlarge, or a family: g5.",
                            )
                        ],
                    ),
                ),
                (
                    "tag",
                    models.CharField(
                        blank=True,
                        help_text="Only instances with this tag: a key, or key=value.",
                        max_length=385,
                        validators=[
                            django.core.validators.RegexValidator(
                                "[\\x00-\\x1f\\x7f]",
                                "Use one line of plain text.",
                                inverse_match=True,
                            ),
                            django.core.validators.RegexValidator(
                                "^\\s*[^=\\s]", "Give a key, or key=value."
                            ),
                        ],
                    ),
                ),
                (
                    "idle_minutes",
                    models.PositiveIntegerField(
                        default=120,
                        help_text="Every GPU must be measured, and idle, for this long.",
                        validators=[
                            django.core.validators.MinValueValidator(10),
                            django.core.validators.MaxValueValidator(10080),
                        ],
                        verbose_name="minutes idle",
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("notify", "Only notify the owner"),
                            ("stop", "Notify the owner, then stop it"),
                        ],
                        default="notify",
                        max_length=10,
                    ),
                ),
                (
                    "grace_minutes",
                    models.PositiveIntegerField(
                        default=60,
                        help_text="From the notice to the stop. Work, or a keep-alive tag, calls the stop off.",
                        validators=[
                            django.core.validators.MinValueValidator(5),
                            django.core.validators.MaxValueValidator(10080),
                        ],
                        verbose_name="minutes of grace",
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                (
                    "live_since",
                    models.DateTimeField(
                        editable=False, help_text="Empty in a dry run.", null=True
                    ),
                ),
                (
                    "account",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleet.cloudaccount",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.team",
                    ),
                ),
            ],
            options={"ordering": ["name", "id"]},
        ),
        migrations.CreateModel(
            name="UsageImport",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("imported_by", models.CharField(blank=True, max_length=150)),
                ("imported_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("rows", models.PositiveIntegerField(help_text="The entries that it added.")),
                (
                    "cost",
                    core.money.DollarField(help_text="Of those entries, as they were imported."),
                ),
            ],
            options={"ordering": ["-id"]},
        ),
        migrations.CreateModel(
            name="Bill",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "due_at",
                    models.DateTimeField(
                        db_index=True,
                        default=django.utils.timezone.now,
                        editable=False,
                        help_text="Empty when done.",
                        null=True,
                    ),
                ),
                ("lease", models.UUIDField(editable=False, null=True)),
                (
                    "leased_until",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                (
                    "source",
                    models.CharField(
                        choices=[
                            ("upload", "Upload"),
                            ("command", "Command line"),
                            ("export", "S3 export"),
                        ],
                        max_length=10,
                    ),
                ),
                ("files", models.JSONField(help_text="The names of its parts.")),
                ("digest", models.CharField(blank=True, db_index=True, max_length=64)),
                ("manifest", models.JSONField(help_text="Its key in S3, and its ETag.", null=True)),
                ("submitted_by", models.CharField(blank=True, max_length=150)),
                ("submitted_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "delivered_at",
                    models.DateTimeField(
                        default=django.utils.timezone.now,
                        help_text="It cannot know of usage after this.",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("receiving", "Receiving"),
                            ("queued", "Queued"),
                            ("importing", "Importing"),
                            ("imported", "Imported"),
                            ("replaced", "Replaced"),
                            ("withdrawn", "Withdrawn"),
                            ("failed", "Failed"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=10,
                    ),
                ),
                ("progress", models.PositiveSmallIntegerField(default=0, help_text="Percent.")),
                ("attempts", models.PositiveSmallIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("warnings", models.JSONField(default=list)),
                (
                    "format",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("cur_legacy", "Legacy CUR"),
                            ("cur2", "CUR 2.0"),
                            ("focus", "FOCUS"),
                            ("cost_explorer", "Cost Explorer"),
                            ("own_export", "GPU Ledger's own export"),
                        ],
                        max_length=20,
                    ),
                ),
                ("currency", models.CharField(blank=True, max_length=3)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "export",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="bills",
                        to="billing.billexport",
                    ),
                ),
            ],
            options={"ordering": ["-id"]},
        ),
        migrations.CreateModel(
            name="StatementLine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "usage_month",
                    models.DateField(db_index=True, help_text="Earlier, for an adjustment."),
                ),
                ("team_name", models.CharField(max_length=100)),
                ("purpose", models.CharField(blank=True, max_length=100)),
                ("owner", models.CharField(blank=True, max_length=100)),
                ("run", models.CharField(blank=True, max_length=100)),
                (
                    "kind",
                    models.CharField(
                        blank=True, help_text="Where there is no instance.", max_length=10
                    ),
                ),
                (
                    "instance_type",
                    models.CharField(blank=True, help_text="Likewise.", max_length=220),
                ),
                ("machine", models.CharField(max_length=400)),
                ("micros", models.BigIntegerField(help_text="The exact amount.")),
                ("cents", models.BigIntegerField(help_text="What is charged.")),
                (
                    "billed_cents",
                    models.BigIntegerField(help_text="Empty for an adjustment.", null=True),
                ),
                ("unpriced_seconds", models.BigIntegerField(default=0)),
                (
                    "closed_month",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="lines",
                        to="billing.closedmonth",
                    ),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleet.instance",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.team",
                    ),
                ),
            ],
            options={"ordering": ["id"]},
        ),
        migrations.CreateModel(
            name="IdleSpell",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("rule_name", models.CharField(max_length=100)),
                (
                    "dry_run",
                    models.BooleanField(help_text="Nobody was told, and nothing was stopped."),
                ),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("notified", "Notified"),
                            ("stopping", "Stopping"),
                            ("stopped", "Stopped"),
                            ("not_stopped", "Cannot be stopped"),
                            ("called_off", "Called off"),
                        ],
                        default="notified",
                        max_length=12,
                    ),
                ),
                (
                    "detail",
                    models.TextField(blank=True, help_text="Why it ended, or was not stopped."),
                ),
                ("idle_since", models.DateTimeField()),
                ("noticed_at", models.DateTimeField()),
                ("told_at", models.DateTimeField(help_text="When the notice left.", null=True)),
                (
                    "stop_at",
                    models.DateTimeField(help_text="When the grace period ends.", null=True),
                ),
                ("stopped_at", models.DateTimeField(null=True)),
                (
                    "hourly_micros",
                    models.BigIntegerField(
                        help_text="Without disks. Empty if unpriced.", null=True
                    ),
                ),
                (
                    "checked_at",
                    models.DateTimeField(help_text="It was idle, or stayed stopped, until then."),
                ),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "instance",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="fleet.instance",
                    ),
                ),
                (
                    "mail",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="core.mail",
                    ),
                ),
                (
                    "rule",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="spells",
                        to="billing.idlerule",
                    ),
                ),
                (
                    "stop",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="fleet.instanceaction",
                    ),
                ),
            ],
            options={
                "ordering": ["-noticed_at", "-id"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("ended_at", None)),
                        fields=("rule", "instance"),
                        name="one_spell",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="BillChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("part", models.PositiveIntegerField()),
                ("data", models.BinaryField()),
                (
                    "bill",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chunks",
                        to="billing.bill",
                    ),
                ),
            ],
            options={"ordering": ["id"]},
        ),
        migrations.CreateModel(
            name="BillPeriod",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("payer", models.CharField(max_length=200)),
                ("month", models.DateField()),
                ("provider", models.CharField(max_length=200)),
                ("final", models.BooleanField(help_text="It has been invoiced.")),
                ("live", models.BooleanField(default=False, help_text="It is the one in force.")),
                (
                    "sums",
                    models.JSONField(
                        help_text="Its rows by type, with amounts as exact decimal text."
                    ),
                ),
                (
                    "bill",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="periods",
                        to="billing.bill",
                    ),
                ),
            ],
            options={
                "ordering": ["-month", "payer", "id"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("live", True)),
                        fields=("payer", "month"),
                        name="one_live_bill",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Posting",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("day", models.DateField(db_index=True)),
                ("live", models.BooleanField(default=False)),
                (
                    "stale",
                    models.BooleanField(
                        default=False, help_text="What it was split by has changed."
                    ),
                ),
                (
                    "accounts",
                    models.JSONField(default=list, help_text="Whose estimates it stands in for."),
                ),
                (
                    "staged_for",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="billing.bill",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("live", True)), fields=("day",), name="one_live_posting"
                    )
                ]
            },
        ),
        migrations.CreateModel(
            name="BillAccount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("account", models.CharField(max_length=200)),
                ("name", models.CharField(blank=True, max_length=200)),
                ("first_day", models.DateField()),
                ("last_day", models.DateField(help_text="Of any usage.")),
                (
                    "through",
                    models.DateField(
                        help_text="The last day that the bill covers in full.", null=True
                    ),
                ),
                (
                    "period",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="accounts",
                        to="billing.billperiod",
                    ),
                ),
            ],
            options={"ordering": ["account", "id"]},
        ),
        migrations.CreateModel(
            name="BillLine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("day", models.DateField()),
                ("account", models.CharField(max_length=200)),
                ("region", models.CharField(blank=True, max_length=40)),
                ("resource", models.CharField(blank=True, max_length=500)),
                ("disk", models.BooleanField(default=False)),
                ("instance_type", models.CharField(blank=True, max_length=220)),
                ("market", models.CharField(blank=True, max_length=20)),
                ("category", models.CharField(max_length=12)),
                ("committed", models.BooleanField(default=False)),
                ("team", models.CharField(blank=True, max_length=100)),
                ("purpose", models.CharField(blank=True, max_length=100)),
                ("owner", models.CharField(blank=True, max_length=100)),
                ("seconds", models.BigIntegerField()),
                ("amortized_micros", models.BigIntegerField()),
                (
                    "net_micros",
                    models.BigIntegerField(help_text="Amortized, after negotiated discounts."),
                ),
                (
                    "period",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="lines",
                        to="billing.billperiod",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["period", "day"], name="billing_bil_period__94067a_idx")
                ]
            },
        ),
        migrations.CreateModel(
            name="Variance",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("account", models.CharField(max_length=200)),
                ("resource", models.CharField(blank=True, max_length=500)),
                ("instance_type", models.CharField(blank=True, max_length=220)),
                ("estimated_seconds", models.BigIntegerField(default=0)),
                ("billed_seconds", models.BigIntegerField(default=0)),
                ("estimate", models.BigIntegerField(default=0)),
                ("hours", models.BigIntegerField(default=0)),
                ("rates", models.BigIntegerField(default=0)),
                ("commitments", models.BigIntegerField(default=0)),
                ("discounts", models.BigIntegerField(default=0)),
                ("disks", models.BigIntegerField(default=0)),
                (
                    "disks_billed",
                    models.BigIntegerField(default=0, help_text="No cause: what its disks cost."),
                ),
                (
                    "unseen",
                    models.BigIntegerField(default=0, help_text="Billed, but we never saw it run."),
                ),
                (
                    "unbilled",
                    models.BigIntegerField(
                        default=0, help_text="We saw it run, but it is not billed."
                    ),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleet.instance",
                    ),
                ),
                (
                    "period",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="variances",
                        to="billing.billperiod",
                    ),
                ),
                (
                    "posting",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="variances",
                        to="billing.posting",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="ledgerrow",
            name="posting",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="billing.posting",
            ),
        ),
        migrations.AddField(
            model_name="usageentry",
            name="imported_in",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="entries",
                to="billing.usageimport",
            ),
        ),
    ]
