"""Put serve.py under load with made-up questions of known answer, and sum up the replies."""

from __future__ import annotations

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median
from urllib.error import HTTPError
from urllib.request import urlopen

PEOPLE = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Riga"]
TRADES = ["baker", "pilot", "nurse", "tailor", "chemist", "farmer"]


def make_case(chance: random.Random) -> tuple[dict[str, str], str | None]:
    """A request and its answer. One in ten asks for what the passage does not say."""
    count = chance.randint(1, 5)
    columns = [chance.sample(pool, count) for pool in (PEOPLE, TRADES, CITIES, range(1950, 2020))]
    facts = list(zip(*columns, strict=True))
    context = " ".join("{}, a {}, moved to {} in {}.".format(*fact) for fact in facts)
    person, trade, city, year = chance.choice(facts)
    answerable = [
        (f"Where did {person} move?", city),
        (f"When did the {trade} move?", str(year)),
        (f"Who moved to {city}?", person),
    ]
    question, answer = chance.choice([*answerable * 3, (f"What car does {person} drive?", None)])
    return {"question": question, "context": context}, answer


def ask(url: str, request: dict[str, str]) -> dict:
    began = time.monotonic()
    try:
        with urlopen(f"{url}/answer", json.dumps(request).encode()) as response:
            return json.load(response) | {"seconds": time.monotonic() - began}
    except HTTPError as error:
        return {"error": f"status {error.code}"}
    except OSError as error:
        return {"error": str(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    chance = random.Random(0)
    cases = [make_case(chance) for _ in range(args.requests)]
    began = time.monotonic()
    with ThreadPoolExecutor(args.clients) as clients:
        replies = list(clients.map(lambda case: ask(args.url, case[0]), cases))
    seconds = time.monotonic() - began

    for error, count in Counter(reply["error"] for reply in replies if "error" in reply).items():
        print(f"Failed with {error}: {count}")
    if not (answered := [reply for reply in replies if "error" not in reply]):
        raise SystemExit(1)
    wait = median(reply["seconds"] for reply in answered)
    print(f"Answered {len(answered)} in {seconds:.0f} s, with a median wait of {wait:.1f} s")
    asked = Counter(each["expert"] for reply in answered for each in [reply, *reply["others"]])
    best = Counter(reply["expert"] for reply in answered)
    for expert, count in asked.most_common():
        print(f"{expert}: asked {count}, best {best[expert]}")
    qualities: dict[str, list[float]] = {}
    for (_, truth), reply in zip(cases, replies, strict=True):
        if "error" not in reply:
            is_right = truth and truth.lower() in reply["answer"].lower()
            verdict = "Right" if is_right else "Wrong" if truth else "Not in the passage"
            qualities.setdefault(verdict, []).append(reply["quality"])
    for verdict, values in sorted(qualities.items()):
        print(f"{verdict}: {len(values)}, of mean quality {fmean(values):.2f}")


if __name__ == "__main__":
    main()
