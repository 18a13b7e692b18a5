"""Entry point of ``python -m jcaffe``."""

import sys

from jcaffe.cli import main

sys.exit(main())
