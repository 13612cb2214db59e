"""DJL's async, rolling-batch and plain modes, behind one `handle`."""

from handlers.hosts.djl.adapter_calls import register_adapter, unregister_adapter, update_adapter
from handlers.hosts.djl.dispatch import create_handle, handle

__all__ = ["create_handle", "handle", "register_adapter", "unregister_adapter", "update_adapter"]
