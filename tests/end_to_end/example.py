"""The training example, made tiny, and the weights that it ends with when nothing disturbs it."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.server import CHECKOUT
from tests.torch_helpers.processes import Process, rank_variables

EXAMPLE = CHECKOUT / "examples/tiny_transformer"
QUICK_PYTHON = Path(__file__).with_name("quick_python")
STEPS = 150
TINY = f"--steps {STEPS} --save-every 10 --width 16 --layers 1 --batch-size 8"
# Only the first attempt is slow, so that there is time to interrupt it.
SETUP = 'delay=0; [ "$GPULEDGER_ATTEMPT" != 1 ] || delay=0.25'


def weights_in(log):
    [digest] = re.findall(r"weights sha256 (\w+)", log)
    return digest


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, launcher):
    @cache
    def weights(count):
        folder = tmp_path_factory.mktemp("uninterrupted")
        command = [EXAMPLE / "train.py", *TINY.split(), "--checkpoints", folder / "checkpoints"]
        ranks = [
            Process(launcher, folder / f"{rank}.log", command, env)
            for rank, env in enumerate(rank_variables(count))
        ]
        try:
            assert [rank.wait() for rank in ranks] == [0] * count, ranks[0].output
        finally:
            for rank in ranks:
                rank.kill()
        return weights_in(ranks[0].output)

    return weights


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for script in (EXAMPLE / "train.py", Path(__file__).with_name("hanging_save.py")):
        shutil.copy(script, folder)
    for words in (
        "init -b main",
        "add .",
        "-c user.name=t -c user.email=t@example.com commit -m t",
    ):
        subprocess.run(["git", *words.split()], cwd=folder, check=True, capture_output=True)
    return folder.as_uri()
