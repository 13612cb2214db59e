"""The embedded server: DJL's routes and those that it lacks, over the same services, with no Java."""

from handlers.hosts.embedded.server import Server, run

__all__ = ["Server", "run"]
