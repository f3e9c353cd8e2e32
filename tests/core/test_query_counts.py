"""No page or list asks the database more often when there is more to show."""

import re

from benchmarks import large_company
from tests.core import addresses
from tests.support import sample_data

# The schema reads no rows, and the admin site's pages about one row are Django's own.
SAME = r"^api:schema$|^admin:.*_(add|change|delete|history)$"


def test_no_address_takes_more_queries_in_a_larger_company(sample, pages, api):
    large_company.build(gpus=24, months=3, runs=60)
    urls = {name: url for name, url in addresses.readable().items() if not re.search(SAME, name)}
    few = addresses.count_queries(urls, pages, api)

    large_company.build(gpus=48, months=3, runs=120)
    sample_data.build(2)
    many = addresses.count_queries({name: urls[name] for name in few}, pages, api)

    assert {"overview", "metrics", "api:runs-list", "admin:training_run_changelist"} <= set(few)
    assert {name: (few[name], many[name]) for name in few if many[name] > few[name]} == {}
