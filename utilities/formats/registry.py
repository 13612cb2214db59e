"""Every wire format, and how a request is matched to one.

To add a format, write a module that has a parser, a `Renderer` and a `Format` that pairs them. Then give it a rule in
`detect_format`. If it has a URL of its own, add that to `Route`, to `ROUTE_FORMATS` and to the embedded server.
"""

from __future__ import annotations

from utilities.errors import RequestError
from utilities.formats.base import Body, Format
from utilities.formats.chat import CHAT
from utilities.formats.completions import COMPLETIONS
from utilities.formats.jumpstart import BARE_PROMPT, DIALOGS, JUMPSTART, holds_dialogs
from utilities.formats.lmi import LMI
from utilities.formats.lmi_vllm import LMI_VLLM
from utilities.formats.tgi import TGI, is_from_tgi_client
from utilities.settings import Settings
from utilities.types import Route

EXPECTED_BODIES = (
    'Send a JSON object with "messages" or "prompt" (OpenAI), "inputs" (LMI, TGI) or "text_inputs" (JumpStart), or a '
    "prompt as application/x-text"
)
# The format in which each route reports an error that comes before the body has shown its own format.
ROUTE_FORMATS: dict[Route, Format] = {
    "invocations": LMI,
    "openai": CHAT,
    "tgi": TGI,
    "generate": TGI,
    "generate_stream": TGI,
}


def detect_format(body: Body, route: Route, settings: Settings) -> Format:
    """Return the format that a body is written in. A key whose value is null counts as absent.

    The shape of the body decides, because DJL does not tell us which URL a request was sent to.
    """
    if isinstance(body, str):
        return BARE_PROMPT
    if body.get("text_inputs") is not None:
        return JUMPSTART
    if body.get("inputs") is not None:
        if holds_dialogs(body["inputs"]):
            return DIALOGS
        if settings.tgi_compat or ROUTE_FORMATS[route] is TGI or is_from_tgi_client(body.get("parameters")):
            return TGI
        return LMI_VLLM if settings.lmi_compat else LMI
    if body.get("messages") is not None:
        return CHAT
    if body.get("prompt") is not None:
        return COMPLETIONS
    raise RequestError(f"The body has no prompt. {EXPECTED_BODIES}")
