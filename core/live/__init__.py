"""Live updates. A message only names what changed; browsers then ask the views for it."""

import logging
from typing import Literal

from asgiref.sync import async_to_sync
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
                async_to_sync(layer.group_send)(GROUP, message)
        except Exception as error:
            logger.warning("Could not publish %s, so pages will poll for it: %s", topic, error)

    transaction.on_commit(send)
