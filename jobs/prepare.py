"""spark-submit jobs/prepare.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
