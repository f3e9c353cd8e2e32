import sys

from gpuledger_agent.client.cli import main

sys.exit(main())
