import array
import json
import os
import socket
import sys
from pathlib import Path

from gpuledger_agent.keeper import FILES
from gpuledger_agent.keeper.keeper import Keeper


def main(home: Path) -> None:
    with socket.socket(fileno=os.dup(0)) as agent:
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(len(FILES) * descriptors.itemsize)
        message, attached, _, _ = agent.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
        if not attached:
            sys.exit("The agent went away before it handed over the job.")
        descriptors.frombytes(attached[0][2])
        with agent.makefile("rb") as rest:
            message += rest.read()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    Keeper(home, json.loads(message), dict(zip(FILES, descriptors))).run()


main(Path(sys.argv[1]))
