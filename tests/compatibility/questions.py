"""What the recorder asks. The tests read each release's own copy, so a change here reaches only later recordings.

The model knows the texts in train.py. Keep to those, since elsewhere two tokens may be nearly tied.
"""

DAYS, GARDEN, FOX, COUNT, AS_JSON = "Monday, Tuesday,", "My garden is", "The fox is", "Count:", "As JSON:"
GARDEN_IDS, GREEN_ID, COMMA_ID = [297, 310, 291], 307, 14
COLOUR = [{"role": "user", "content": "Name a colour."}]
BRIEFLY = [{"role": "system", "content": "Be brief."}, *COLOUR]
DRY = [{"role": "user", "content": "Is it dry?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ONLY_ROME = {**CITY, "properties": {"city": {"const": "Rome"}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
RESULT = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "call_1", "content": "dry"}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
NOT_GREEN = {"type": "regex", "value": " (red|blue) today"}
# Too mild to change this model's text. They show that each name is still taken.
MILD = {"repetition_penalty": 1.01, "presence_penalty": 0.01, "frequency_penalty": 0.01, "no_repeat_ngram_size": 8}
MILD |= {"min_new_tokens": 1, "max_time": 100, "min_p": 0.9, "typical_p": 0.99, "ignore_eos": False}
STREAM = {"stream": True}
FUNCTIONS = [{"type": "function", "name": "weather", "parameters": CITY}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": CITY}]
JSON_LINES, CSV = {"Content-Type": "application/jsonlines"}, {"Content-Type": "text/csv"}
WHERE, PARIS, RAIN = "Where is Paris?", "Paris is in France.", "It is raining."


def lmi(inputs, beside=None, **parameters):
    return {"body": {"inputs": inputs, "parameters": parameters, **(beside or {})}}


def tgi(route, inputs, beside=None, **parameters):
    return {"route": f"POST {route}", **lmi(inputs, beside, **parameters)}


def jumpstart(text_inputs, **parameters):
    return {"body": {"text_inputs": text_inputs, **parameters}}


def chat(messages, **parameters):
    return {"route": "POST /v1/chat/completions", "body": {"messages": messages, "temperature": 0, **parameters}}


def completion(prompt, **parameters):
    return {"route": "POST /v1/completions", "body": {"prompt": prompt, "temperature": 0, **parameters}}


def responses(given, **parameters):
    return {"route": "POST /v1/responses", "body": {"input": given, "temperature": 0, **parameters}}


def messages(turns, **parameters):
    body = {"messages": turns, "max_tokens": 60, "temperature": 0, **parameters}
    return {"route": "POST /v1/messages", "body": body}


def post(route, **body):
    return {"route": f"POST {route}", "body": body}


def with_options(requests, **options):
    return {name: {"options": options, **request} for name, request in requests.items()}


def call(method, argument, **parameters):
    return {"method": method, "argument": argument, "parameters": parameters}


REQUESTS = {
    "lmi": lmi(DAYS),
    "lmi default length": {"body": {"inputs": COUNT}},
    "lmi list": lmi([DAYS, GARDEN], max_new_tokens=2),
    "lmi details": lmi(GARDEN, details=True),
    "lmi top tokens and prefill": lmi(
        GARDEN, max_new_tokens=1, details=True, top_n_tokens=3, decoder_input_details=True
    ),
    "lmi stop": lmi(DAYS, stop_sequences=["nes"], details=True),
    "lmi stop kept": lmi(DAYS, stop=",", include_stop_str_in_output=True),
    "lmi stop ids": lmi(DAYS, stop_token_ids=[COMMA_ID]),
    "lmi full text": lmi(DAYS, return_full_text=True, max_length=7),
    "lmi special tokens": lmi(GARDEN, skip_special_tokens=False),
    "lmi truncate": lmi(f"{DAYS}{COUNT}", truncate=4, max_new_tokens=2),
    "lmi seed": lmi(GARDEN, do_sample=True, seed=4, top_k=3, top_p=0.99, temperature=1.2),
    "lmi other parameters": lmi(GARDEN, seed=1, **MILD),
    "lmi several": lmi(GARDEN, num_return_sequences=3, seed=1, top_k=3, max_new_tokens=1, details=True),
    "lmi beams": lmi(GARDEN, num_beams=3, num_return_sequences=2, max_new_tokens=2, details=True),
    "lmi grammar": lmi(GARDEN, grammar=NOT_GREEN),
    "lmi adapter": lmi(GARDEN, {"adapters": "blue"}),
    "lmi adapter for each": lmi([GARDEN, GARDEN], adapters=["blue", ""]),
    "lmi adapter header": lmi(GARDEN) | {"headers": {"X-Amzn-SageMaker-Adapter-Identifier": "blue"}},
    "lmi ignored": lmi(GARDEN, flavour="mint"),
    "lmi request id": lmi(GARDEN) | {"headers": {"X-Request-Id": "mine-1"}},
    "lmi stream": lmi(GARDEN, STREAM, details=True),
    "lmi stream of a split character": lmi(FOX, STREAM),
    "lmi stream with a stop": lmi(DAYS, stream=True, stop=["day, T"]),
    "lmi bad value": lmi(DAYS, top_p=7) | {"blames": "top_p"},
    "lmi too long": lmi(DAYS, max_new_tokens=1000) | {"blames": "max_new_tokens"},
    "lmi unknown adapter": lmi(DAYS, adapters="absent") | {"blames": "absent"},
    "not json": {"body": "{", "blames": "JSON"},
    "no format": {"body": {}, "blames": "inputs"},
    "tgi": tgi("/", DAYS),
    "tgi stream": tgi("/", GARDEN, STREAM),
    "tgi default length": tgi("/generate", COUNT),
    "tgi details": tgi("/generate", GARDEN, details=True, decoder_input_details=True),
    "tgi top tokens": tgi("/generate", GARDEN, details=True, top_n_tokens=3, max_new_tokens=1),
    "tgi stop": tgi("/generate", DAYS, stop=["nes"]),
    "tgi temperature of one": tgi("/generate", GARDEN, temperature=1, seed=4),
    "tgi best of": tgi("/generate", GARDEN, best_of=2, do_sample=True, top_k=3, seed=1, max_new_tokens=1, details=True),
    "tgi grammar": tgi("/generate", GARDEN, grammar=NOT_GREEN),
    "tgi adapter": tgi("/generate", GARDEN, adapter_id="blue"),
    "tgi generate_stream": tgi("/generate_stream", GARDEN, details=True, do_sample=True, top_k=3, seed=4),
    "tgi bad value": tgi("/generate", DAYS, temperature=-1) | {"blames": "temperature"},
    "tgi bad stream": tgi("/generate_stream", DAYS, top_p=7) | {"blames": "top_p"},
    "jumpstart": jumpstart(DAYS, max_length=7),
    "jumpstart list": jumpstart([DAYS, GARDEN], stopping_criteria=["Wednesday"]),
    "jumpstart beams": jumpstart(GARDEN, num_return_sequences=2, do_sample=False),
    "jumpstart seed": jumpstart(GARDEN, num_return_sequences=3, do_sample=True, top_k=3, seed=1),
    "jumpstart x-text": {"body": DAYS, "headers": {"Content-Type": "application/x-text"}},
    "jumpstart plain text": {"body": DAYS, "headers": {"Content-Type": "text/plain"}},
    "jumpstart unknown key": jumpstart(DAYS, flavour="mint") | {"blames": "flavour"},
    "dialogs": lmi([COLOUR, BRIEFLY], do_sample=False),
    "dialog with a seed": lmi(COLOUR, seed=4, top_k=3),
    "dialog stream": lmi([BRIEFLY], STREAM, do_sample=False),
    "dialog bad role": lmi([[{"role": "poet", "content": "Hello"}]]) | {"blames": "role"},
    "chat at invocations": {"body": chat(BRIEFLY)["body"]},
    "chat text parts": chat([{"role": "user", "content": [{"type": "text", "text": "Name a colour."}]}]),
    "chat length": chat(COLOUR, max_completion_tokens=2),
    "chat stop": chat(COLOUR, stop=["green"]),
    "chat logprobs": chat(BRIEFLY, logprobs=True, top_logprobs=1),
    "chat samples by default": chat(COLOUR, temperature=None, n=3, seed=1),
    "chat json schema": chat(
        [{"role": "user", "content": AS_JSON}],
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": ONLY_ROME}},
    ),
    "chat json object": chat([{"role": "user", "content": AS_JSON}], response_format={"type": "json_object"}),
    "chat regex": chat(COLOUR, response_format={"type": "regex", "value": r"I like (red|blue)\."}),
    "chat tool call": chat(DRY, tools=TOOLS),
    "chat forced tool call": chat(
        COLOUR, **FORCED | {"tools": [{"function": {"name": "weather", "parameters": ONLY_ROME}}]}
    ),
    "chat tool not called": chat(COLOUR, tools=TOOLS),
    "chat tool result": chat([*DRY, *RESULT], tools=TOOLS),
    "chat adapter": chat(COLOUR, model="blue"),
    "chat other parameters": chat(COLOUR, **MILD),
    "chat ignored": chat(BRIEFLY, flavour="mint"),
    "chat stream": chat(COLOUR, stream=True, stream_options={"include_usage": True}),
    "chat stream with logprobs": chat(BRIEFLY, stream=True, logprobs=True),
    "chat stream of a tool call": chat(DRY, stream=True, **FORCED),
    "chat no messages": chat([]) | {"blames": "messages"},
    "chat bad value": chat(COLOUR, logprobs=True, top_logprobs=-1) | {"blames": "top_logprobs"},
    "completion at invocations": {"body": completion(GARDEN)["body"]},
    "completion default length": completion(COUNT),
    "completion list": completion([DAYS, GARDEN], max_tokens=2),
    "completion of ids": completion(GARDEN_IDS),
    "completion logprobs": completion(GARDEN, logprobs=3, max_tokens=1),
    "completion echo": completion(GARDEN, echo=True, logprobs=0),
    "completion best of": completion(GARDEN, temperature=1, n=2, best_of=3, seed=1),
    "completion beams": completion(GARDEN, num_beams=3, n=3, length_penalty=0.5, early_stopping=True),
    "completion logit bias": completion(GARDEN, logit_bias={str(GREEN_ID): -100}),
    "completion stop": completion(DAYS, stop="nes"),
    "completion stream": completion(GARDEN, stream=True, logprobs=0, stream_options={"include_usage": True}),
    "completion bad value": completion(DAYS, best_of=0) | {"blames": "best_of"},
    "chat with no model": chat(COLOUR),
    "completion with no model": completion(DAYS),
    "chat choice": chat(COLOUR, structured_outputs={"choice": ["I like red.", "No."]}),
    "chat guided regex": chat(COLOUR, guided_regex=r"I like (red|blue)\."),
    "chat guided json": chat([{"role": "user", "content": AS_JSON}], guided_json=ONLY_ROME),
    "chat continued": chat([*COLOUR, {"role": "assistant", "content": "I like"}], continue_final_message=True),
    "completion guided grammar": completion(GARDEN, guided_grammar='root ::= " blue" " today"'),
    "completion bad words": completion(GARDEN, bad_words=["green"]),
    "completion prompt logprobs": completion(GARDEN, prompt_logprobs=0, max_tokens=1),
    "lmi with vllm's keys": lmi(GARDEN, guided_choice=[" red", " blue"], prompt_logprobs=1, details=True),
    "responses": responses("Name a colour.", metadata={"run": "7"}),
    "responses at invocations": {"body": responses(COLOUR, instructions="Be brief.")["body"]},
    "responses length": responses(COLOUR, max_output_tokens=2),
    "responses schema": responses(AS_JSON, text={"format": {"type": "json_schema", "name": "a", "schema": ONLY_ROME}}),
    "responses tool call": responses(DRY, tools=FUNCTIONS),
    "responses tool result": responses(
        [
            *DRY,
            {"type": "function_call", "call_id": "call_1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "call_1", "output": "dry"},
        ],
        tools=FUNCTIONS,
    ),
    "responses stream": responses(BRIEFLY, stream=True),
    "responses stored": responses(COLOUR, previous_response_id="resp_1") | {"blames": "previous_response_id"},
    "count tokens": post("/v1/messages/count_tokens", messages=DRY, tools=ANTHROPIC_TOOLS),
    "tokenize": post("/tokenize", prompt=GARDEN, return_token_strs=True),
    "tokenize messages": post("/tokenize", messages=COLOUR),
    "tokenize as tgi": post("/tokenize", inputs=GARDEN),
    "batch transform": {
        "body": f'{{"inputs": "{DAYS}"}}\n\n{{"inputs": ""}}\n{{"text_inputs": "{GARDEN}"}}\n',
        "headers": JSON_LINES,
        "blames": "inputs",
    },
    "batch transform of a column": {"body": f'"{DAYS}"\n{GARDEN}\n', "headers": CSV},
    "batch transform of a table": {"body": f'inputs,max_new_tokens\n"{DAYS}",2\n{GARDEN},1\n', "headers": CSV},
    "sagemaker runtime": lmi(GARDEN) | {"route": "POST /endpoints/any/invocations"},
    "one model": {"route": "GET /v1/models/blue"},
    "ping": {"route": "GET /ping"},
    "health": {"route": "GET /health"},
    "info": {"route": "GET /info"},
    "models": {"route": "GET /v1/models"},
    "unknown route": {"route": "GET /absent", "blames": ""},
}

# With no prefix cache, the Messages API's count of input tokens does not depend on what was asked before.
ONE_MODEL = {
    "chat with any model": chat(COLOUR, model="any"),
    "messages": messages(COLOUR, model="any"),
    "messages at invocations": {"body": messages(COLOUR, system="Be brief.", anthropic_version="1")["body"]},
    "messages stop": messages(COLOUR, stop_sequences=["green"]),
    "messages continued": messages([*COLOUR, {"role": "assistant", "content": "I like"}]),
    "messages tool call": messages(DRY, tools=ANTHROPIC_TOOLS),
    "messages tool result": messages(
        [
            *DRY,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Paris"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "dry"}]},
        ],
        tools=ANTHROPIC_TOOLS,
    ),
    "messages stream": messages(COLOUR, stream=True),
    "messages bad value": messages(COLOUR, top_p=7) | {"blames": "top_p"},
}
REASONING = {
    "chat thought": chat(COLOUR),
    "chat thought with a budget": chat(COLOUR, thinking_token_budget=3),
    "chat stream of a thought": chat(COLOUR, stream=True),
    "responses thought": responses(COLOUR, reasoning={"effort": "low"}),
    "messages thought": messages(COLOUR, thinking={"type": "adaptive"}),
}
LMI_COMPAT = {
    "lmi_compat details": lmi(GARDEN, details=True, temperature=0),
    "lmi_compat samples": lmi(GARDEN, seed=4, top_k=3),
    "lmi_compat stream": lmi(GARDEN, STREAM, temperature=0),
    "lmi_compat chat stream": chat(BRIEFLY, stream=True),
}
EMBEDDINGS = {
    "embeddings": post("/v1/embeddings", input=[PARIS, RAIN], model="any"),
    "embeddings at invocations": {"body": {"input": PARIS}},
    "embeddings shortened": post("/v1/embeddings", input=PARIS, dimensions=4, normalize=True),
    "embeddings with a prompt": post("/v1/embeddings", input=WHERE, prompt_name="query"),
    "embeddings truncated": post("/v1/embeddings", input=PARIS * 4),
    "embeddings too long": post("/v1/embeddings", input=PARIS * 4, truncate=False) | {"blames": "input"},
    "embeddings of lmi": {"body": {"inputs": PARIS}},
    "embeddings of lmi's list": {"body": [PARIS, RAIN]},
    "embeddings of lmi, normalized": {"body": {"inputs": [PARIS, RAIN], "normalize": True}},
}
RERANKING = {
    "rerank": post("/v1/rerank", query=WHERE, documents=[RAIN, {"text": PARIS}]),
    "rerank the best": post("/v2/rerank", query=WHERE, documents=[RAIN, PARIS], top_n=1, return_documents=False),
    "rerank of tei": post("/rerank", query=WHERE, texts=[RAIN, PARIS]),
    "rerank of lmi": {"body": {"query": WHERE, "texts": [RAIN, PARIS]}},
    "rerank of lmi's pair": {"body": {"text": WHERE, "text_pair": PARIS}},
}
LOGPROBS = completion(GARDEN, logprobs=3, max_tokens=1)
CONFIGURED_REQUESTS = {
    **with_options(ONE_MODEL, enable_prefix_caching=False),
    **with_options(REASONING, enable_prefix_caching=False, model_id="{inputs}/thinker"),
    **with_options(LMI_COMPAT, lmi_compat=True),
    **with_options(EMBEDDINGS, model_id="{inputs}/embedder"),
    **with_options(RERANKING, model_id="{inputs}/reranker"),
    **with_options({"family": LOGPROBS}, family="{inputs}/family.py"),
    **with_options({"family from llama_spec": LOGPROBS}, family="{inputs}/llama_family.py"),
    **with_options({"family that falls back": LOGPROBS}, family="{inputs}/unsupported_family.py"),
    **with_options({"draft model": completion(DAYS)}, speculative_draft_model="{inputs}/checkpoint"),
    **with_options(
        {"chat template": chat([{"role": "user", "content": GARDEN}])}, chat_template="{{ messages[0].content }}"
    ),
}

SCRIPT_CALLS = {
    f"{script} {case}": {"script": script, **request}
    for script in ("Script", "TransformersScript")
    for case, request in {
        "stop": jumpstart([DAYS, GARDEN], max_new_tokens=8, stopping_criteria=["Wednesday"]),
        "bad value": jumpstart(DAYS, top_p=7) | {"blames": "top_p"},
    }.items()
}

LLM_CALLS = {
    "generate": call("generate", DAYS),
    "generate list": call("generate", [DAYS, GARDEN], max_new_tokens=2),
    "generate logprobs": call("generate", GARDEN, logprobs=3, max_tokens=1),
    "generate several": call("generate", [GARDEN], n=3, temperature=1, seed=1),
    "generate adapter": call("generate", GARDEN, adapters="blue"),
    "chat": call("chat", COLOUR),
    "chat logprobs": call("chat", BRIEFLY, logprobs=True, top_logprobs=1),
    "chat tool call": call("chat", DRY, **FORCED),
    "stream": call("stream", DAYS, stop="Friday"),
    "stream messages": call("stream", COLOUR),
    "bad value": call("generate", DAYS, top_p=7) | {"blames": "top_p"},
    "unknown parameter": call("stream", DAYS, flavour="mint") | {"blames": "flavour"},
}

TOOLKIT_CALLS = {
    "lmi": lmi(DAYS),
    "chat": {"body": {"messages": COLOUR, "seed": 4}},
    "tgi_compat": lmi(GARDEN) | {"options": {"tgi_compat": "true"}},
    "reply_shape": lmi(GARDEN) | {"options": {"reply_shape": "list", "return_full_text": "true"}},
    "jumpstart_reply": jumpstart([DAYS, GARDEN]) | {"options": {"jumpstart_reply": "generated_texts"}},
    "x-text": {"body": DAYS, "content_type": "application/x-text", "options": {"jumpstart_reply": "generated_texts"}},
    "formatters": {"body": {"question": "Name a colour."}, "options": {"formatters": "{inputs}/formatters.py"}},
}

GENERATE_RUNS = {
    "file": {"arguments": ["--prompts", "{inputs}/prompts.jsonl"]},
    "system": {"arguments": ["--prompt", "Name a colour.", "--system", "Be brief."]},
    "stop": {"arguments": ["--prompt", DAYS, "--raw", "--stop", "Friday"]},
    "seed": {"arguments": ["--prompt", GARDEN, "--raw", "--temperature", "1", "--top-k", "3", "--seed", "4"]},
    "compare": {"arguments": ["--prompt", "Name a colour.", "--adapter", "{inputs}/adapter", "--compare"]},
    "table": {"arguments": ["--prompts", "{inputs}/prompts.csv", "--column", "question"]},
    "failure": {"arguments": ["--prompt", DAYS, "--max-new-tokens", "1000"], "blames": "max_new_tokens"},
}

# Each option of a package shows in these answers.
PACKAGE_OPTIONS = {"max_model_len": "24", "served_model_name": "gardener", "jumpstart_reply": "generated_texts"}
PACKAGE_REQUESTS = [completion(GARDEN), lmi(COUNT), jumpstart(GARDEN), lmi(GARDEN, adapters="blue")]
PACKAGE_GENERATE = {"arguments": ["--prompt", COUNT, "--raw"]}

MERGED_CALL = {"body": LOGPROBS["body"]}
INT4_CALLS = [{"body": LOGPROBS["body"]}, lmi(DAYS)]
MAP_FLAGS = ["--layers", "0,-1", "--pooling", "last", "--part-rows", "2", "--max-length", "8"]

# What a family needs is not here. Only some fields of its classes are public, and the families in `inputs` use those.
PUBLIC_NAMES = """
    handlers.hosts.djl.handle handlers.hosts.djl.register_adapter handlers.hosts.djl.update_adapter
    handlers.hosts.djl.unregister_adapter
    handlers.hosts.sagemaker.model_fn handlers.hosts.sagemaker.input_fn handlers.hosts.sagemaker.predict_fn
    handlers.hosts.sagemaker.output_fn
    handlers.TextGenerationService.initialized handlers.TextGenerationService.initialize
    handlers.TextGenerationService.inference handlers.TextGenerationService.tokenizer
    handlers.bloom.BloomService handlers.falcon.FalconService handlers.generic.GenericService handlers.gpt2.Gpt2Service
    handlers.gpt_neox.GptNeoxService handlers.gptj.GptjService handlers.litgpt.LitGptService
    handlers.llama.LlamaService handlers.mpt.MptService handlers.qwen.QwenService
    handlers.LLM handlers.LLM.generate handlers.LLM.chat handlers.LLM.stream
    handlers.InferenceServer handlers.InferenceServer.start handlers.InferenceServer.shutdown
    handlers.InferenceServer.running handlers.InferenceServer.map handlers.InferenceServer.imap
    handlers.InferenceServer.__enter__
    handlers.input_formatter handlers.output_formatter handlers.create_handle
    handlers.gemma.GemmaService handlers.granite.GraniteService handlers.mixtral.MixtralService
    handlers.olmo.OlmoService handlers.phi.PhiService handlers.smollm3.SmolLm3Service
    handlers.EmbeddingService.initialize handlers.EmbeddingService.inference handlers.load_model
    utilities.process_input utilities.add_stopping_criteria_to_model_kwargs utilities.generate_text
    utilities.model_output_to_batch_output utilities.format_djl_output utilities.get_torch_dtype_from_str
""".split()
