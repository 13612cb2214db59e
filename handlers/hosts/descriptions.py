"""What the embedded server says about its model, in the shapes that clients expect."""

from __future__ import annotations

import time
from typing import Any

from handlers.service import TextGenerationService
from utilities.formats.order import MOST_PROMPTS
from utilities.formats.parameters import MOST_SEQUENCES, MOST_STOPS
from utilities.kernels.interface import PAGE_TOKENS

HEALTHY = {"status": "Healthy"}
OWNER = "djl-llm"


def openai_models(service: TextGenerationService) -> dict[str, Any]:
    model = {"id": service.settings.model_name, "object": "model", "created": int(time.time()), "owned_by": OWNER}
    model |= {"max_model_len": service.engine.capacity.context}
    adapters = [model | {"id": name, "parent": model["id"]} for name in service.adapters.names]
    return {"object": "list", "data": [model, *adapters]}


def tgi_info(service: TextGenerationService) -> dict[str, Any]:
    capacity = service.engine.capacity
    return {
        "model_id": service.settings.model_name,
        "model_sha": service.settings.revision,
        "model_dtype": str(service.backend.dtype),
        "model_device_type": service.backend.device.type,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": capacity.sequences + service.settings.max_queued_requests,
        "max_best_of": MOST_SEQUENCES,
        "max_stop_sequences": MOST_STOPS,
        "max_input_tokens": capacity.context - 1,
        "max_total_tokens": capacity.context,
        "max_batch_total_tokens": capacity.pages * PAGE_TOKENS,
        "max_batch_size": capacity.sequences,
        "max_client_batch_size": MOST_PROMPTS,
        "router": OWNER,
    }
