"""spark-submit jobs/train.py CONFIG, or torchrun --nproc-per-node N jobs/train.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
