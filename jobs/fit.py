"""spark-submit jobs/fit.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["fit", *sys.argv[1:]]))
