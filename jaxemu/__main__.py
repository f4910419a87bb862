"""`python -m jaxemu` is the `jaxemu` command."""

import sys

from jaxemu.cli import main

sys.exit(main())
