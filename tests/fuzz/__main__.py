"""`make fuzz`: schemathesis looks for server errors in the API, working from our own schema."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import Server, fetch, redis_namespace

HERE = Path(__file__).parent
# What was written is then read back, and rows are deleted only when nothing else needs them.
PASSES = (["POST", "PATCH", "PUT"], ["GET"], ["DELETE"])


def fuzz(database, schemathesis, flags):
    mode = "production" if database == "postgresql" else "embedded"
    command = [sys.executable, "-m", "tests.fuzz.sealed"]
    # With Redis, `serve` runs no workers. They are what would call webhooks, AWS, SSH and mail.
    with (
        tempfile.TemporaryDirectory() as folder,
        redis_namespace() as redis,
        Server(Path(folder), mode, env=redis, command=command) as server,
    ):
        seeded = server.run("seed", seconds=600)
        assert seeded.returncode == 0, seeded.stderr
        schema = f"{server.serve().url}/api/v1/schema/?format=json"
        (Path(folder) / "schema.json").write_bytes(fetch(schema, token=server.api.token)[1])
        env = {"PATH": os.environ["PATH"], "SCHEMATHESIS_HOOKS": str(HERE / "hooks.py")}
        env["VALID_BODIES"] = seeded.stdout
        failed = False
        for methods in PASSES:
            arguments = [
                *("run", "schema.json", "--url", server.url, "--max-redirects", "0"),
                *("--header", f"Authorization: Bearer {server.api.token}"),
                *("--checks", "not_a_server_error", "--request-timeout", "90"),
                *("--include-method-regex", "(?i)" + "|".join(methods), "--warnings", "off"),
                *("--suppress-health-check", "all", "--generation-database", "none", *flags),
            ]
            ran = subprocess.run(
                [schemathesis, *arguments], cwd=folder, env=env, stderr=subprocess.PIPE, text=True
            )
            print(ran.stderr, end="", file=sys.stderr)
            # When its own thread dies, it skips what is left and still reports success.
            failed |= ran.returncode != 0 or "Traceback" in ran.stderr
        assert server.api.get("profile/"), "It locked itself out, so little was tried."
        return failed or "Traceback" in server.log


def main():
    parser = argparse.ArgumentParser(epilog="Any other flag goes to `schemathesis run`.")
    parser.add_argument("schemathesis", type=lambda path: Path(path).absolute())
    parser.add_argument("--database", choices=["postgresql", "sqlite"], help="default: both")
    known, flags = parser.parse_known_args()
    flags = ["--seed", "1", "--max-examples", "25", "--phases", "coverage,fuzzing", *flags]
    databases = [known.database] if known.database else ["postgresql", "sqlite"]
    failures = [name for name in databases if fuzz(name, known.schemathesis, flags)]
    sys.exit(f"It failed on {' and '.join(failures)}." if failures else 0)


main()
