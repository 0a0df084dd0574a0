import sys

from tf_mixed.cli import main

if __name__ == "__main__":
    sys.exit(main())
