"""Train the checkpoint and the adapter in `inputs`. This was run once, and every recording depends on those bytes.

The model knows a few texts by heart, so its replies can be read, and its likeliest token leads by far more than
rounding can change.
"""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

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
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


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
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def main():
    torch.manual_seed(0)
    texts = corpus(["green", "red", "blue"])
    tokenizer, model = train_tokenizer(texts), LlamaForCausalLM(LlamaConfig(**CONFIG))
    train(model, tokenizer, texts, steps=1200)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    files = {"config.json": CONFIG, "tokenizer_config.json": tokenizer_config}
    save(INPUTS / "checkpoint", "model.safetensors", dict(model.named_parameters()), files)
    tokenizer.save(str(INPUTS / "checkpoint/tokenizer.json"), pretty=False)

    model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    train(model, tokenizer, corpus(["blue", "green", "red"]), steps=400)
    files = {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "checkpoint", **LORA}}
    save(INPUTS / "adapter", "adapter_model.safetensors", peft.get_peft_model_state_dict(model), files)


if __name__ == "__main__":
    main()
