"""python3 tests/bench/sweep --help"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path[:1] = [str(ROOT / folder) for folder in ("tests/bench", "tests/system", "client/python")]

if __name__ == "__main__":
    from sweep.command import main

    sys.exit(main())
