"""cloudpickle 3.1.3 drops the name of a function's file, without which a traceback shows no lines."""

import marshal
from collections import ChainMap
from types import CodeType

import cloudpickle


class FilenamePickler(cloudpickle.Pickler):
    """A pickler that keeps each code object whole, with the name of its file."""

    dispatch_table = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )
