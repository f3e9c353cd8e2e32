"""Live updates. A message only names what changed; browsers then ask the views for it."""

import asyncio
import logging
import os
import threading
from functools import cache
from typing import Literal

from channels.layers import get_channel_layer
from django.db import transaction

from core.live.layer import InProcessLayer

logger = logging.getLogger(__name__)

GROUP = "live"
Topic = Literal["instances", "interruptions", "gpus", "spend", "alerts", "runs"]


def publish(topic: Topic) -> None:
    """Tell every open page, once the current transaction has committed."""

    def send() -> None:
        layer, message = get_channel_layer(), {"type": "changed", "topic": topic}
        try:
            if isinstance(layer, InProcessLayer):
                layer.send_from_thread(GROUP, message)
            else:
                sending = layer.group_send(GROUP, message)
                asyncio.run_coroutine_threadsafe(sending, _loop_of(os.getpid())).result()
        except Exception as error:
            logger.warning("Could not publish %s, so pages will poll for it: %s", topic, error)

    transaction.on_commit(send)


@cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    """Connections to Redis belong to a loop, so a loop for each message would connect each time."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="publisher", daemon=True).start()
    return loop
