"""`python -m tests.rigs.cuda MODULE [ARGUMENTS]` is `python -m MODULE [ARGUMENTS]` on the rig."""

import runpy
import sys

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
