"""Write the lines of an OpenAI batch file."""

import json

CHAT_URL = "/v1/chat/completions"
CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Monday"}], "max_tokens": 4, "temperature": 0}


def batch_line(custom_id, body, url=CHAT_URL):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})
