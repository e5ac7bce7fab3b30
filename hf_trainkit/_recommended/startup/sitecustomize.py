"""`hf-trainkit run` puts this folder on PYTHONPATH, so Python runs this file before the script.

The script's own children inherit that, and some of them may be another Python.
"""

import importlib
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if os.environ.get("HF_TRAINKIT_PREFIX") == sys.prefix:
    # `python -m hf_trainkit` also finds a package that is not installed, which the script would not.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_here))))
    try:
        importlib.import_module("hf_trainkit")
    finally:
        sys.path.pop()

# This file hides the environment's own sitecustomize, which must still run.
_self = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
sys.modules.setdefault("sitecustomize", _self)
