"""Every address that can be read, for the query-count test and the page benchmark."""

from urllib.parse import urlencode

from django.db import connection
from django.urls import reverse

from core.periods import previous_month, this_month
from tests.core.routes import all_routes


def _variants():
    """What people ask of a page beyond its first view."""
    last, year = previous_month(this_month()), {"period": "last_12_months"}
    open_month, closed_month = ({"month": f"{m:%Y-%m}"} for m in (last, previous_month(last)))
    explored = [year, {"by": "run"}, year | {"by": "run"}, year | {"by": "owner"}]
    return {
        "spend": [*explored, closed_month],
        "api:explore": explored,
        "ledger": [{"month": "all"}, year | {"team": "Unassigned"}],
        "api:ledger": [{"month": "all"}],
        "statements": [open_month, closed_month],
        "statement": [{"team": "Team 2.1"}],
        "api:statements": [{"team": "Team 2.1"}],
        "waste": [open_month],
        "fleet": [{"q": "node"}, {"gpu_state": "idle"}, {"state": "all"}],
        "runs": [{"q": "training"}, {"state": "ended"}, {"page": "last"}],
        "api:teams-list": [{"operated": "true"}],
        "api:gpus-list": [{"state": "idle"}],
        "api:runs-list": [{"state": "running"}],
    }


def readable(rows=None):
    """By name. `rows` gives, for a model, the id that its pages should show."""
    found, variants = {}, _variants()
    for route in all_routes():
        url = route.url()
        if rows and {"pk", "object_id"} & set(route.arguments) and len(route.arguments) == 1:
            url = reverse(route.name, args=[rows[route.model]]) if route.model in rows else url
        found[route.name] = url
        for query in variants.pop(route.name, ()):
            found[f"{route.name}?{urlencode(query)}"] = f"{url}?{urlencode(query)}"
    assert not variants, f"There are no routes called {list(variants)}"
    return found


def takes_a_token(url):
    return url.startswith(("/api/v1/", "/metrics"))


def count_queries(addresses, pages, api):
    """For each address that answers a GET, by name."""
    counts, made = {}, []

    def note(execute, *statement):
        made.append(statement[0])
        return execute(*statement)

    for name, url in addresses.items():
        made.clear()
        with connection.execute_wrapper(note):
            response = (api if takes_a_token(url) else pages).get(url)
            response.getvalue()
        assert response.status_code < 500, name
        if response.status_code == 200:
            counts[name] = len(made)
    return counts
