import sys

from fastproto.cli import main

sys.exit(main())
