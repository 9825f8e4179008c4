"""The conversations that a host keeps, so that a later call can continue one by the id of its last reply."""

import json
from collections import OrderedDict
from typing import Any
from weakref import WeakKeyDictionary

from grpokit.api.routes import Host
from grpokit.errors import InputError

MAX_STORED_BYTES = 64 * 2**20  # the limit on each host's conversations; the oldest are dropped first
_stored: WeakKeyDictionary[Host, OrderedDict[str, str]] = WeakKeyDictionary()  # each as JSON, by its id


def store(host: Host, name: str, conversation: object) -> None:
    stored = _stored.setdefault(host, OrderedDict())
    stored[name] = json.dumps(conversation)
    while len(stored) > 1 and sum(map(len, stored.values())) > MAX_STORED_BYTES:
        stored.popitem(last=False)


def stored_conversation(host: Host, name: str, field: str, prefix: str) -> Any:
    """Return the conversation that a request names in this field. Each API's ids have a prefix of their own."""
    if not name.startswith(prefix) or name not in _stored.get(host, ()):
        raise InputError(f"{field} names no reply that is stored here. Send the whole conversation.")
    return json.loads(_stored[host][name])
