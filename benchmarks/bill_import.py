"""Time `gpuledger import_bill` on a generated CUR 2.0 of 127 columns, about 1.2 kB a row.

    python benchmarks/bill_import.py [--rows 1000000] [--form gzip] [--gpu-percent 2] [--daily]

Each resource has a row for every hour of last month, or for every day with --daily, which gives
the most lines to store. Exits 1 if a total is wrong or a limit is passed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_MILLION, MEMORY_LIMIT_MB, COLUMNS = 20, 500, 127
FORMS = {
    "gzip": ("bill.csv.gz", "FORMAT csv, COMPRESSION gzip"),
    "csv": ("bill.csv", "FORMAT csv"),
    "parquet": ("bill.parquet", "FORMAT parquet"),
}
_COSTS = """reservation_effective_cost reservation_unused_recurring_fee
    reservation_unused_amortized_upfront_fee_for_billing_period savings_plan_used_commitment
    savings_plan_savings_plan_effective_cost savings_plan_total_commitment_to_date"""
_EMPTY_COSTS = """line_item_net_unblended_cost reservation_net_effective_cost
    reservation_net_unused_recurring_fee savings_plan_net_savings_plan_effective_cost
    reservation_net_unused_amortized_upfront_fee_for_billing_period discount_total_discount"""


def rows_query(options: argparse.Namespace) -> str:
    month = (datetime.now(UTC).replace(day=1) - timedelta(days=1)).strftime("%Y-%m-01")
    hours, typed = 24 if options.daily else 1, options.form == "parquet"
    steps = 28 * 24 // hours

    def moment(value: str) -> str:
        return value if typed else f"strftime({value}, '%Y-%m-%dT%H:%M:%S.000Z')"

    tags = "MAP {'user_team': 'team-' || resource % 12, 'user_name': 'node-' || resource}"
    columns = {
        "bill_billing_period_start_date": moment(f"TIMESTAMP '{month}'"),
        "bill_invoice_id": "NULL::VARCHAR",
        "bill_payer_account_id": "'111122223333'",
        "identity_line_item_id": "left(sha256(resource::VARCHAR), 52)",
        "identity_time_interval": "strftime(began, '%xT%XZ/') || strftime(ended, '%xT%XZ')",
        "line_item_availability_zone": "'us-east-1a'",
        "line_item_currency_code": "'USD'",
        "line_item_line_item_description": "'$1.006 per On Demand Linux Instance Hour, or so'",
        "line_item_line_item_type": "'Usage'",
        "line_item_product_code": "'AmazonEC2'",
        "line_item_resource_id": "'i-0' || left(md5(resource::VARCHAR), 16)",
        "line_item_unblended_cost": "cost::DOUBLE",
        "line_item_usage_account_id": "(444455550000 + resource % 20)::VARCHAR",
        "line_item_usage_account_name": "'account-' || resource % 20",
        "line_item_usage_amount": f"{hours}::DOUBLE",
        "line_item_usage_start_date": moment("began"),
        "line_item_usage_end_date": moment("ended"),
        "line_item_usage_type": "if(gpu, 'BoxUsage:g5.xlarge', 'Requests-Tier' || resource % 300)",
        "product": "to_json(MAP {'product_name': repeat('Elastic Compute Cloud, ', 14)})::VARCHAR",
        "product_region_code": "'us-east-1'",
        "reservation_reservation_a_r_n": "NULL::VARCHAR",
        "resource_tags": tags if typed else f"to_json({tags})",
        **dict.fromkeys(_COSTS.split(), "0::DOUBLE"),
        **dict.fromkeys(_EMPTY_COSTS.split(), "NULL::DOUBLE"),
    }
    others = ["NULL::VARCHAR", "0::DOUBLE", "NULL::VARCHAR", "'attribute-' || resource % 997"]
    for index in range(COLUMNS - len(columns)):
        columns[f"product_attribute_{index}"] = others[index % len(others)]
    listed = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    return f"""SELECT {listed} FROM (
        SELECT n // {steps} AS resource, resource % 100 < {options.gpu_percent} AS gpu,
            TIMESTAMP '{month}' + to_hours(n % {steps} * {hours}) AS began,
            began + to_hours({hours}) AS ended, (n * 7919 % 99991 + 1) * 0.0000123457 AS cost
        FROM range({options.rows}) AS numbers(n)
    )"""


def generate(options: argparse.Namespace, path: Path) -> None:
    """In a process of its own: a child's peak memory starts at its parent's."""
    copy = f"COPY ({rows_query(options)}) TO '{path}' ({FORMS[options.form][1]})"
    code = "import duckdb, sys; duckdb.execute('SET enable_progress_bar = false;' + sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, copy], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--form", choices=FORMS, default="gzip")
    parser.add_argument("--gpu-percent", type=int, default=2)
    parser.add_argument("--daily", action="store_true")
    parser.add_argument("--keep", type=Path, help="the file to generate, or to use again")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = (options.keep or Path(folder) / FORMS[options.form][0]).absolute()
        if not path.exists():
            generate(options, path)
        environment = os.environ | {
            "GPULEDGER_HOME": f"{folder}/home",
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'agent'}",
        }
        environment.pop("DATABASE_URL", None)
        gpuledger = [sys.executable, "-c", "from gpuledger.cli import main; main()"]
        subprocess.run([*gpuledger, "migrate", "-v0"], env=environment, check=True)
        started = time.monotonic()
        with subprocess.Popen(
            [*gpuledger, "import_bill", path, "--json"], env=environment, stdout=subprocess.PIPE
        ) as process:
            output = process.stdout.read() if process.stdout else b""
            _, status, usage = os.wait4(process.pid, 0)
        seconds, size = time.monotonic() - started, path.stat().st_size
    if status:
        return 1

    bill, peak_mb = json.loads(output), usage.ru_maxrss / 1024
    total = sum(n * 7919 % 99991 + 1 for n in range(options.rows)) * Decimal("0.0000123457")
    right = bill["rows"] == options.rows and abs(Decimal(bill["billed"]) - total) <= Decimal("1e-6")
    print(
        f"{options.rows:,} rows, {options.form}, {size / 2**20:,.0f} MB, "
        f"{options.gpu_percent}% GPU, {'daily' if options.daily else 'hourly'}: "
        f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{peak_mb:.0f} MB at most, totals {'right' if right else 'WRONG'}"
    )
    in_time = seconds <= SECONDS_PER_MILLION * max(1, options.rows / 1_000_000)
    return 0 if right and in_time and peak_mb <= MEMORY_LIMIT_MB else 1


if __name__ == "__main__":
    sys.exit(main())
