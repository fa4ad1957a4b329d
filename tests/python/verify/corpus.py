"""`corpus.py FILE.NAME` runs one of the small training scripts that lie beside it."""

import importlib
import sys

kind, name = sys.argv[1].split(".")
getattr(importlib.import_module(kind), name)()
