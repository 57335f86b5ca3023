"""Train from a checkout: torchrun --nproc_per_node=8 launch/train.py +experiment=qwen7b"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megarlhf.cli import main

    main(["train", *sys.argv[1:]])
