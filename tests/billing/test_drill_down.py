import html
import re


def test_each_share_on_the_spend_page_links_to_ledger_rows_that_sum_to_it(world, aws, pages):
    aws.attach(aws.launch(tags={"team": "R&D", "purpose": "a+b"}), 100)
    aws.launch("p4d.24xlarge")
    world.post("usage", gpu_type="Rented H100", hours=30, cost_per_hour=2, purpose="A+B")
    world.post("opening-balances", month="2026-11", amount="70")
    world.wait(hours=20)
    world.sync()
    world.wait(seconds=100)

    shares = re.findall(
        r'href="(/spend/ledger/[^"]+)">\s*<span class="name">.*\s*<span class="number">([^<]+)',
        pages.get("/spend/?by=market").text,
    )

    assert len(shares) == 2 + 2 + 4
    for url, amount in shares:
        query = html.unescape(url).partition("?")[2]
        rows = world.api.get(f"/api/v1/spend/ledger/?{query}").json()["results"]
        assert f"${sum(float(row['cost']) for row in rows):,.2f}" == amount
        assert f">{amount}</strong>" in pages.get(html.unescape(url)).text
