from decimal import Decimal as D


def set_budget(world, amount):
    return f"/api/v1/budgets/{world.post('budgets', name='All', amount=amount, emails=[])['id']}/"


def test_past_months_keep_the_amount_that_they_had(world):
    url = set_budget(world, "1000")
    world.go_to(2027, 1, 5)

    world.api.patch(url, {"amount": "3000"})

    months = ("2026-10", "2026-11", "2026-12", "2027-01")
    assert [world.summary(month)["budget"] for month in months] == [
        None,
        "1000.000000",
        "1000.000000",
        "3000.000000",
    ]


def test_an_ended_budget_keeps_its_past_months(world):
    url = set_budget(world, "1000")
    world.go_to(2026, 12, 5)

    world.api.delete(url)

    assert (world.summary("2026-11")["budget"], world.summary()["budget"]) == ("1000.000000", None)


def test_a_budgets_scope_cannot_change(world):
    answer = world.api.patch(set_budget(world, "1000"), {"purpose": "training"})

    assert answer.status_code == 400
    assert "Create another budget" in answer.json()["detail"]


def test_the_forecast_carries_the_burn_rate_to_the_end_of_the_month(world, aws):
    world.go_to(2026, 11, 30, 10)
    aws.price("g5.xlarge", 10)
    aws.launch()
    url = set_budget(world, "100")
    world.wait(hours=4)
    world.sync()

    budget = world.api.get(url).json()

    assert (D(budget["spent"]), budget["percent_used"], D(budget["forecast"])) == (40, 40, 140)


def test_a_budget_for_no_purpose_is_refused_and_not_taken_for_the_whole_organisation(world):
    refusal = world.post(
        "budgets", expect=[400], name="x", amount=1, emails=[], purpose="Unassigned"
    )

    assert "no purpose" in refusal["purpose"][0]


def test_a_month_that_has_ended_shows_what_was_left_and_is_no_longer_on_track(world, page_as):
    set_budget(world, "1000")
    world.post("usage", gpu_type="H100", hours=1, cost_per_hour=850, purpose="tests")
    world.go_to(2026, 12, 5)
    pages = page_as("viewer")

    page = pages.get("/budgets/?month=2026-11").text

    assert "$150.00" in page
    assert "Within budget" in page
    assert "On track" in pages.get("/budgets/").text


def test_what_came_under_watch_on_one_day_is_named_under_one_date(world, pages):
    world.sync()

    page = pages.get("/budgets/").text

    assert "Watching began on 10 Nov 2026 for the fleet and AWS account main." in page
