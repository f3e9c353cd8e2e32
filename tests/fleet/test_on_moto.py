"""The sync against a separate implementation of EC2 and STS, over HTTP."""

import pytest

from fleet.aws import clients
from tests.support.world import World


@pytest.fixture
def moto(moto_process, monkeypatch):
    moto_process.reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_process.url)
    clients.forget()
    yield moto_process
    clients.forget()


def test_instances_disks_and_restarts_are_read_from_ec2s_real_replies(moto, api):
    world, ec2 = World(None, None, api), moto.client("ec2")
    image = ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
    ids = {
        name: ec2.run_instances(ImageId=image, InstanceType=name, MinCount=1, MaxCount=1)[
            "Instances"
        ][0]["InstanceId"]
        for name in ("g5.xlarge", "m5.large", "g4ad.xlarge")
    }
    world.connect("own")
    other = world.connect("other", role_arn="arn:aws:iam::210987654321:role/ledger")

    states = []
    for act in (
        ec2.describe_instances,
        ec2.stop_instances,
        ec2.start_instances,
        ec2.terminate_instances,
    ):
        act(InstanceIds=[ids["g5.xlarge"]])
        world.sync()
        [listed] = api.get("/api/v1/instances/").json()["results"]
        states.append(
            (listed["state"], float(listed["burn_rate"]) > 1, float(listed["burn_rate"]) > 0)
        )

    assert states == [
        ("running", True, True),
        ("stopped", False, True),
        ("running", True, True),
        ("terminated", False, False),
    ]
    other.refresh_from_db()
    assert (other.aws_account_id, other.syncs.get().error) == ("210987654321", "")
