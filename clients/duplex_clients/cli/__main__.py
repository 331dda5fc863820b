"""`python -m duplex_clients.cli`, for a machine where nothing can be installed."""

import sys

from duplex_clients.cli.main import main

sys.exit(main())
