from billing.models.bills import *  # noqa: F403
from billing.models.budgets import *  # noqa: F403
from billing.models.enforcement import *  # noqa: F403
from billing.models.entries import *  # noqa: F403
from billing.models.ledger import *  # noqa: F403
from billing.models.reports import *  # noqa: F403
from billing.models.waste import *  # noqa: F403
