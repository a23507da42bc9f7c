"""`python -m sparkfeat`, which is also the form that `torchrun -m` takes."""

import sys

from sparkfeat.workflow.cli import main

sys.exit(main())
