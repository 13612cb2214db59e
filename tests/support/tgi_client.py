"""Call a server with TGI's own client, and print what its parser made of the replies. Usage: URL PROMPT CHAT_ROOT"""

import json
import sys

from text_generation import Client
from text_generation.types import Message

client, prompt = Client(sys.argv[1], timeout=60), sys.argv[2]
replies = {
    "plain": client.generate(prompt, max_new_tokens=5, decoder_input_details=True, top_n_tokens=2, truncate=3),
    "best_of": client.generate(prompt, max_new_tokens=5, best_of=3, do_sample=True),
    "warm": client.generate(prompt, max_new_tokens=5, temperature=1.5),
    "regex": client.generate(prompt, grammar={"type": "regex", "value": r"\d{4}"}),
}
replies["chat"] = Client(sys.argv[3], timeout=60).chat([Message(role="user", content=prompt)], max_tokens=5, seed=1)
results = {name: reply.model_dump(mode="json") for name, reply in replies.items()}
results["stream"] = [event.model_dump(mode="json") for event in client.generate_stream(prompt, max_new_tokens=5)]
try:
    client.generate(prompt, max_new_tokens=5000)
except Exception as error:
    results["error"] = [type(error).__name__, str(error)]
print(json.dumps(results))
