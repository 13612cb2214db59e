"""Run the Python on stdin in .venv-clients, and fail if it tries to reach anything but loopback."""

import gc
import sys
import types

refused = []


def allow_only_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        refused.append(host)
        raise OSError(f"{host} is not loopback")


gc.disable()  # the clients take seconds to import, and -I keeps our sitecustomize from shortening that
sys.addaudithook(allow_only_loopback)
# LlamaIndex's client imports llama.cpp, through a package that it takes two prompt templates from, and never calls it.
sys.modules["llama_cpp"] = types.SimpleNamespace(Llama=None)
exec(sys.stdin.read(), {"__name__": "__main__"})
assert not refused, refused  # a client may have swallowed the error
