"""What a row may hold beside plain arrays, tensors and Python's own values.

The native module walks a row, and asks `kinds` to take apart whatever it cannot store itself. Most
such values are `objects`: the name of a class, the contents of one of the `bases`, and attributes.
A name is looked up only in the `registry` of classes that this process has stored itself, so a row
chooses nothing that is imported or called.
"""

from ferrow._rows.registry import UnknownClass, adopt, produced

__all__ = ["UnknownClass", "adopt", "produced"]
