"""DJL's entry point. DJL executes this file several times, so all state lives in the package."""

from handlers.hosts.djl import handle

__all__ = ["handle"]
