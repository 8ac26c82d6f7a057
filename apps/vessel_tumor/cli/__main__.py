"""The command as `python -m vessel_tumor.cli`, which is how torchrun starts it."""

import sys

from vessel_tumor.cli import main

sys.exit(main())
