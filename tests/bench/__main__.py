"""python3 tests/bench --help"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/system"), str(ROOT / "client/python")]

if __name__ == "__main__":
    from command import main

    sys.exit(main())
