"""Steers most generated requests to real rows. Left alone, nearly all would end at a look-up."""

import json
import os
import random

import schemathesis
from schemathesis.core.media_types import YAML_MEDIA_TYPES

VALID_BODIES = json.loads(os.environ["VALID_BODIES"])
# The first of each is the fuzzer's own, and changing it would lock the fuzzer out.
OWN_FIRST_ROW = ("users", "api-tokens")


@schemathesis.deserializer(*YAML_MEDIA_TYPES)
def yaml_as_text(context, response):
    """Its own reader dies on a pool's manifest, which has several documents, and skips the rest."""
    return response.text


@schemathesis.hook
def before_call(context, case, kwargs):
    chance = random.Random(repr((case.path, case.path_parameters, case.query, case.body)))
    resource, path = case.path.split("/")[3], case.path_parameters or {}
    if "id" in path and resource in OWN_FIRST_ROW:
        path["id"] = 2
    elif "id" in path and chance.random() < 0.9:
        path["id"] = 1
    if "uuid" in path and chance.random() < 0.9:
        path["uuid"] = "GPU-1"
    if not isinstance(case.body, dict):
        return
    if resource in VALID_BODIES and case.method == "POST" and chance.random() < 0.6:
        kept = chance.sample(sorted(case.body), min(2, len(case.body)))
        case.body = VALID_BODIES[resource] | {name: case.body[name] for name in kept}
    if resource == "commands":
        case.body.pop("wait", None)  # with no workers, it would wait all of that time
