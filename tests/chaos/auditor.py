"""Answers each line of evidence with a line that lists what is wrong.

Until the last chance, the first thing wrong is enough to say that it is too early.
"""

import json
import os
import sys
from itertools import islice

import django


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "gpuledger.settings"
    django.setup()
    from tests.chaos.audits import AUDITS

    for line in sys.stdin:
        evidence = json.loads(line)
        found = (violation for audit in AUDITS for violation in audit(evidence))
        print(json.dumps(list(found if evidence["last_chance"] else islice(found, 1))), flush=True)


if __name__ == "__main__":
    main()
