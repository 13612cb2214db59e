"""DJL's entry point. DJL executes this file several times, so all state lives in the package."""

from handlers.hosts.djl import handle, register_adapter, unregister_adapter, update_adapter

__all__ = ["handle", "register_adapter", "unregister_adapter", "update_adapter"]
