"""Be one worker of SageMaker's Hugging Face toolkit.

Usage: MODEL_DIRECTORY CALLS, as JSON [[type, body], ...]. A call may also have a third item, its headers.
"""

import json
import sys

import mms
from mms.context import Context, RequestProcessor
from mms.metrics.metrics_store import MetricsStore
from mms.service import PredictionException
from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService

context, service, results = Context("model", sys.argv[1], {}, 1, 0, mms.__version__), HuggingFaceHandlerService(), []
service.initialize(context)
for content_type, body, *more in json.loads(sys.argv[2]):
    headers = dict(*more) | {"Content-Type": content_type}
    context.request_ids, context.request_processor = {0: "id"}, [RequestProcessor(headers)]
    context.metrics = MetricsStore(context.request_ids, context.model_name)
    try:
        (reply,) = service.handle([{"body": bytearray(json.dumps(body, ensure_ascii=False).encode())}], context)
        results.append([200, json.loads(reply)])
    except PredictionException as error:
        results.append([error.error_code, error.message])
print(json.dumps({"backend": service.model.backend.description, "results": results}))
