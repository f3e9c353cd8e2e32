"""Answers each line of evidence with a line that lists what is wrong."""

import json
import os
import sys

import django


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "gpuledger.settings"
    django.setup()
    from tests.chaos.audits import AUDITS

    for line in sys.stdin:
        evidence = json.loads(line)
        print(json.dumps([found for audit in AUDITS for found in audit(evidence)]), flush=True)


if __name__ == "__main__":
    main()
