import sys

from duplex_clients.cli.main import main

sys.exit(main())
