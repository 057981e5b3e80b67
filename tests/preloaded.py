"""What the server of `forked.py` imports by a call, and not by name."""

from truestep.plugins import import_peft

import_peft()
