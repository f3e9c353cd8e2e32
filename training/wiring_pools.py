from typing import Any

from django.urls import path

from training.api import pools as pools_api
from training.pages import pools

PAGES: list[Any] = [
    path("fleet/pools/", pools.pool_list, name="pools"),
    path("fleet/pools/new/", pools.new_pool, name="new_pool"),
    path("fleet/pools/new/hosts/", pools.new_host_pool, name="new_host_pool"),
    path("fleet/pools/<int:pk>/", pools.pool_page, name="pool"),
    path("fleet/pools/<int:pk>/edit/", pools.edit_pool, name="edit_pool"),
    path("fleet/pools/<int:pk>/delete/", pools.delete_pool, name="delete_pool"),
    path("fleet/pools/<int:pk>/kubernetes/", pools.export, name="pool_kubernetes"),
]
RESOURCES: dict[str, Any] = {"pools": pools_api.Pools}
API: list[Any] = [path("pool-presets/", pools_api.PoolPresets.as_view(), name="pool-presets")]
