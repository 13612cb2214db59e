"""Start as `djl-llm serve` does, answer a chat with each checkpoint, and print the modules that were imported."""

import json
import sys
from queue import SimpleQueue

import handlers.cli
import handlers.hosts.djl.dispatch
import handlers.hosts.embedded  # noqa: F401
from handlers.services.discovery import import_families
from handlers.services.families import service_for
from utilities.checkpoint.config import CONFIG_MAPPING, config_class
from utilities.types import RawRequest

for folder in sys.argv[1:]:
    properties = {"model_id": folder, "device_id": -1, "quantize": "int4"}
    service = service_for(properties)
    service.initialize(properties)
    service.warm_up()
    replies = SimpleQueue()
    body = {"messages": [{"role": "user", "content": "my garden"}], "max_tokens": 1}
    service.submit(RawRequest(json.dumps(body).encode(), {"content-type": "application/json"}), replies.put)
    assert replies.get().status == 200
for model_type in import_families().keys() & CONFIG_MAPPING.keys():
    config_class(model_type)
print(json.dumps(list(sys.modules)))
