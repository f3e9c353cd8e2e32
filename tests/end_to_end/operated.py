"""A real server that operates an account on moto, and what AWS and its machines would do."""

import base64
import json
import re
import shlex
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime

from tests.support.metadata import MetadataServer
from tests.support.nvml import Standin
from tests.support.server import eventually

REGION = "us-east-1"
WARNING = "EC2 Spot Instance Interruption Warning"
STATE_CHANGE = "EC2 Instance State-change Notification"


def event(kind, instance, at=None, **detail):
    """As EventBridge delivers it."""
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": kind,
        "source": "aws.ec2",
        "account": "123456789012",
        "time": f"{at or datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "region": REGION,
        "resources": [f"arn:aws:ec2:{instance['zone']}:instance/{instance['provider_id']}"],
        "detail": {"instance-id": instance["provider_id"], **detail},
    }


def warning(instance, at=None):
    return event(WARNING, instance, at, **{"instance-action": "terminate"})


class OperatedAccount:
    def __init__(self, server, moto):
        self.server, self.api = server, server.api
        self._ec2, self._sqs = moto.client("ec2"), moto.client("sqs")
        self._queue = self._sqs.create_queue(QueueName="gpuledger")["QueueUrl"]
        account = {"regions": [REGION], "mode": "operate", "event_queue_url": self._queue}
        self.api.post("cloud-accounts/", name="production", **account)
        # moto has no parameter for the Deep Learning AMI.
        image = self._ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        self.api.post(
            "launch-profiles/", name="default", account="production", region=REGION, image=image
        )

    def launch_spot(self, name):
        asked = {"profile": "default", "instance_types": ["g4dn.xlarge"], "market": "spot"}
        self.api.post("launches/", name=name, **asked)
        return self.running(name)

    def running(self, name):
        def found():
            listed = self.api.list("instances/")
            return [row for row in listed if (row["name"], row["state"]) == (name, "running")]

        [instance] = eventually(found)
        return instance

    def terminate(self, instance):
        route = f"instances/{instance['id']}/"
        self.api.post(f"{route}terminate/")
        eventually(lambda: self.api.get(route)["state"] == "terminated")

    def at_aws(self, name):
        named = [{"Name": "tag:Name", "Values": [name]}]
        reservations = self._ec2.describe_instances(Filters=named)["Reservations"]
        return [instance for group in reservations for instance in group["Instances"]]

    def send(self, *events):
        for one in events:
            self._sqs.send_message(QueueUrl=self._queue, MessageBody=json.dumps(one))

    def queue_is_empty(self):
        counts = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        found = self._sqs.get_queue_attributes(QueueUrl=self._queue, AttributeNames=counts)
        return set(found["Attributes"].values()) == {"0"}

    @contextmanager
    def booted(self, instance, name=None):
        """Run a real agent with what the user data gives it. Yields the machine's metadata."""
        instance_id = instance["provider_id"]
        name = name or instance["name"]
        stored = self._ec2.describe_instance_attribute(InstanceId=instance_id, Attribute="userData")
        script = base64.b64decode(stored["UserData"]["Value"]).decode()
        given = dict(re.findall(r"^export (\w+)=(.+)$", script, re.MULTILINE))
        [url], [token] = (shlex.split(given[f"GPULEDGER_{key}"]) for key in ("URL", "TOKEN"))
        [flags] = re.findall(r'sh "\$installer" (.+) && break', script)
        assert url == self.server.url

        nvml = Standin(self.server.folder / name, "t4-idle")
        nvml.append(f"[gpu 0]\nuuid = GPU-{uuid.uuid4()}")
        with MetadataServer(json.dumps({"instanceId": instance_id, "region": REGION})) as metadata:
            agent = self.server.start_agent(
                nvml,
                *flags.split(),
                name=name,
                token=token,
                env={"AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url},
            )
            try:
                eventually(
                    lambda: any(h["reporting"] for h in self.api.list(f"hosts/?name={name}"))
                )
                metadata.agent = agent
                yield metadata
            finally:
                agent.kill()
