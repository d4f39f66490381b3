"""python3 tests/bench --help"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/system"), str(ROOT / "client/python")]

if __name__ == "__main__":
    if sys.argv[1:2] == ["serving"]:
        from traffic.command import main as serve

        sys.exit(serve(sys.argv[2:]))
    if sys.argv[1:2] == ["generation"]:
        from generation.command import main as generate

        sys.exit(generate(sys.argv[2:]))
    if sys.argv[1:2] == ["jit"]:
        from jitted import main as compare

        sys.exit(compare(sys.argv[2:]))
    if sys.argv[1:2] == ["published"]:
        from published import main as run_files

        sys.exit(run_files(sys.argv[2:]))
    from command import main

    sys.exit(main())
