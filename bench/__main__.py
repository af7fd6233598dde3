import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a user's attacks.py would shadow ours.
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from bench.cli.main import main

    sys.exit(main())
