"""The real client libraries, pointed at a server on loopback. Where it lacks a route, they are sent to /invocations."""

import json
import subprocess

import boto3
import botocore.config
import openai
from huggingface_hub import InferenceClient

from tests.support.tools import ROOT, lmi_python

DJL_SERVING_ROUTES = ("/v1/chat/completions",)


def openai_client(server):
    def reroute(request):
        if server.host == "engine" or (server.host == "serving" and request.url.path not in DJL_SERVING_ROUTES):
            request.url = request.url.copy_with(path="/invocations")

    http = openai.DefaultHttpxClient(event_hooks={"request": [reroute]}, headers={"Connection": "close"})
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http)


def inference_client(server, path="/invocations", **options):
    return InferenceClient(server.url + path, token="unused", headers={"Connection": "close"}, **options)


def sagemaker_client(url, session_token=None):
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused", "aws_session_token": session_token}
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    return boto3.client("sagemaker-runtime", "us-east-1", endpoint_url=url, config=config, **keys)


def invoke_endpoint(server, body, content_type="application/json", **arguments):
    def reroute(request, **_):
        request.url = f"{server.url}/invocations"

    client = sagemaker_client(server.url)
    if server.host != "embedded":
        client.meta.events.register("before-send", reroute)
    content = body if isinstance(body, str) else json.dumps(body)
    return json.load(
        client.invoke_endpoint(EndpointName="ours", ContentType=content_type, Body=content, **arguments)["Body"]
    )


def through_tgi_client(server, prompt):
    """It pins an old Hub client, so it runs in an environment of its own."""
    arguments = [f"{server.url}/invocations", prompt, server.url + chat_root(server)]
    return json.loads(subprocess.check_output([lmi_python(), "-m", "tests.support.tgi_client", *arguments], cwd=ROOT))


def chat_root(server):
    """For clients that add /v1/chat/completions themselves. The engine's host takes anything below /invocations."""
    return "/invocations" if server.host == "engine" else ""
