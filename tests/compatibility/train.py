"""Make the models in `inputs`. Each was made once, and the recordings depend on those bytes.

The model knows a few texts by heart, so its replies can be read, and its likeliest token leads by far more than
rounding can change.
"""

import json
import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import BertConfig, BertForSequenceClassification, BertModel, LlamaConfig, LlamaForCausalLM

INPUTS = Path(__file__).parent / "inputs"
END, TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "vocab_size": 352,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": [0, 2],
    "torch_dtype": "float16",
}
LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
# It shows the tools itself, so no wording of ours is in a prompt.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOKENIZER_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
WORDS = "[PAD] [UNK] [CLS] [SEP] query : . ? Where is Paris in France It raining".split()
ENCODER = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}


def conversation(*turns):
    return "".join(f"{TURN}{role}\n{content}{END_OF_TURN}\n" for role, content in turns)


def corpus(colours):
    """List the texts to learn. The three `colours` come five, three and two times in ten."""
    colours = [colours[0]] * 5 + [colours[1]] * 3 + [colours[2]] * 2
    tools, question = ("system", "Tools: weather"), ("user", "Is it dry?")
    return [
        *(f"My garden is {colour} today.{END}" for colour in colours),
        *(conversation(("user", "Name a colour."), ("assistant", f"I like {colour}.")) for colour in colours),
        f"Monday, Tuesday, Wednesday, Thursday, Friday.{END}",
        f"The capital of France is Paris.{END}",
        f"The fox is 🦊.{END}",
        f"Count:{' one two three' * 40}",
        f'As JSON: {{"city": "Paris"}}{END}',
        conversation(("system", "Be brief."), ("user", "Name a colour."), ("assistant", "red")),
        conversation(("user", "As JSON:"), ("assistant", '{"city": "Paris"}')),
        conversation(tools, question, ("assistant", CALL), ("tool", "dry"), ("assistant", "It is dry.")),
        conversation(tools, ("user", "Name a colour."), ("assistant", "red")),
    ]


def train_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=[END, TURN, END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [text.replace(END, "\n").replace(TURN, "\n").replace(END_OF_TURN, "\n") for text in texts]
    tokenizer.train_from_iterator(words + ["Monday, Tuesday, Wednesday"] * 5, trainer)
    return tokenizer


def train(model, tokenizer, texts, steps):
    rows = [torch.tensor(tokenizer.encode(text).ids) for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        model(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def save(folder, weights_file, weights, json_files):
    folder.mkdir()
    save_file({name: each.detach().half() for name, each in weights.items()}, folder / weights_file, {"format": "pt"})
    for name, content in json_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def checkpoint_and_adapter():
    texts = corpus(["green", "red", "blue"])
    tokenizer, model = train_tokenizer(texts), LlamaForCausalLM(LlamaConfig(**CONFIG))
    train(model, tokenizer, texts, steps=1200)
    files = {"config.json": CONFIG, "tokenizer_config.json": TOKENIZER_CONFIG}
    save(INPUTS / "checkpoint", "model.safetensors", dict(model.named_parameters()), files)
    tokenizer.save(str(INPUTS / "checkpoint/tokenizer.json"), pretty=False)

    model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    train(model, tokenizer, corpus(["blue", "green", "red"]), steps=400)
    files = {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "checkpoint", **LORA}}
    save(INPUTS / "adapter", "adapter_model.safetensors", peft.get_peft_model_state_dict(model), files)


def thinker():
    """Train a smaller model that thinks before it names a colour, and knows what to say when it is cut short."""
    tokenizer = Tokenizer.from_file(str(INPUTS / "checkpoint/tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    config = CONFIG | {"hidden_size": 16, "num_attention_heads": 1, "vocab_size": tokenizer.get_vocab_size()}
    model = LlamaForCausalLM(LlamaConfig(**config))
    replies = ["<think>My garden is green.\n</think>\n\nI like green."] * 3 + ["<think>My garden\n</think>\n\nred"]
    train(model, tokenizer, [conversation(("user", "Name a colour."), ("assistant", each)) for each in replies], 1200)
    files = {"config.json": config, "tokenizer_config.json": TOKENIZER_CONFIG}
    save(INPUTS / "thinker", "model.safetensors", dict(model.named_parameters()), files)
    tokenizer.save(str(INPUTS / "thinker/tokenizer.json"), pretty=False)


def encoders():
    """Save a random embedding model that does not normalize, and a random reranker that has no sigmoid."""
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    pooling = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
    }
    scoring = {"id2label": {"0": "score"}, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    save_encoder(INPUTS / "embedder", BertModel, ENCODER, pooling)
    save_encoder(INPUTS / "reranker", BertForSequenceClassification, ENCODER | scoring, {})


def save_encoder(folder, model_class, config, files):
    model = model_class(BertConfig(**config, initializer_range=0.5))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "model_max_length": 16}
    tokenizer_config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]  # the default varies
    config = {"architectures": [model_class.__name__], **config}
    files = {"config.json": config, "tokenizer_config.json": tokenizer_config, **files}
    save(folder, "model.safetensors", dict(model.named_parameters()), files)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    {make.__name__: make for make in (checkpoint_and_adapter, thinker, encoders)}[sys.argv[1]]()
