"""The forms in which models are trained to call tools.

To add one, add an entry to `TOOL_FORMATS`. One that chat/derived_formats.py can read from its template needs none.
"""

from __future__ import annotations

import re

from utilities.text.tools.literal_arguments import GEMMA, PYTHON
from utilities.text.tools.tool_format import ToolFormat
from utilities.text.tools.xml_arguments import XmlSyntax


def _deepseek_markup(parser_name: str, block: str) -> ToolFormat:
    """Return the format of DeepSeek V3.2 or V4, which differ only in the tag around all the calls."""
    return ToolFormat(
        parser_names=(parser_name,),
        signature=("｜DSML｜", f"{block}>"),
        openings=(f"<｜DSML｜{block}>",),
        may_be_mentioned=True,
        headers=('\n<｜DSML｜invoke name="NAME">',),
        syntax=XmlSyntax(
            name_start='\n<｜DSML｜parameter name="',
            name_end='" string="',
            value_start='TYPE">',
            value_end="</｜DSML｜parameter>",
            type_names=("true", *["false"] * 5),
        ),
        footers=("\n</｜DSML｜invoke>",),
        separator="",
        end=f"\n</｜DSML｜{block}>",
    )


HERMES = ToolFormat(  # Qwen's too, and the one that we teach a model that has none
    parser_names=("hermes",),
    signature=(r"\btools\b", "<tool_call>", r'arguments\\?"'),
    openings=("<tool_call>",),
    may_be_mentioned=True,
    starts=("\n",),
    footers=("}\n</tool_call>",),
    separator="\n<tool_call>\n",
)
# The first whose signature is found wins.
TOOL_FORMATS = (
    ToolFormat(
        parser_names=("qwen3_coder", "qwen3_xml"),
        signature=("<tool_call>", "<function=", "<parameter="),
        openings=("<tool_call>",),
        may_be_mentioned=True,
        starts=("\n",),
        headers=("<function=NAME>\n",),
        syntax=XmlSyntax(name_start="<parameter=", name_end=">\n", value_end="\n</parameter>\n"),
        footers=("</function>\n</tool_call>",),
        separator="\n<tool_call>\n",
    ),
    ToolFormat(
        parser_names=("seed_oss",),
        signature=("<seed:tool_call>", "<parameter="),
        openings=("<seed:tool_call>",),
        may_be_mentioned=True,
        starts=("\n",),
        headers=("<function=NAME>",),
        syntax=XmlSyntax(name_start="\n<parameter=", name_end=">", value_end="</parameter>", has_python_values=True),
        footers=("\n</function>\n</seed:tool_call>",),
        separator="\n<seed:tool_call>\n",
    ),
    ToolFormat(  # Since GLM-4.7 it has no line breaks.
        parser_names=("glm45", "glm47", "poolside_v1"),
        signature=("<tool_call>", "<arg_key>", "<arg_value>"),
        openings=("<tool_call>",),
        may_be_mentioned=True,
        starts=("", "\n"),
        headers=("NAME\n",),
        syntax=XmlSyntax(
            name_start="<arg_key>", name_end="</arg_key>", value_start="\n<arg_value>", value_end="</arg_value>"
        ),
        footers=("\n</tool_call>",),
        separator="\n<tool_call>",
    ),
    ToolFormat(
        parser_names=("minimax_m2",),
        signature=("<minimax:tool_call>", "<invoke name="),
        openings=("<minimax:tool_call>",),
        may_be_mentioned=True,
        headers=('\n<invoke name="NAME">',),
        syntax=XmlSyntax(name_start='\n<parameter name="', name_end='">', value_end="</parameter>"),
        footers=("\n</invoke>",),
        separator="",
        end="\n</minimax:tool_call>",
    ),
    _deepseek_markup("deepseek_v32", "function_calls"),
    _deepseek_markup("deepseek_v4", "tool_calls"),
    ToolFormat(  # and R1
        parser_names=("deepseek_v3",),
        signature=("<｜tool▁calls▁begin｜>", "```json"),
        openings=("<｜tool▁calls▁begin｜>",),
        headers=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
        footers=("\n```<｜tool▁call▁end｜>",),
        separator="\n",
        end="<｜tool▁calls▁end｜>",
    ),
    ToolFormat(
        parser_names=("deepseek_v31",),
        signature=("<｜tool▁calls▁begin｜>",),
        openings=("<｜tool▁calls▁begin｜>",),
        headers=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
        footers=("<｜tool▁call▁end｜>",),
        separator="",
        end="<｜tool▁calls▁end｜>",
    ),
    ToolFormat(
        parser_names=("kimi_k2",),
        signature=(r"<\|tool_calls_section_begin\|>",),
        openings=("<|tool_calls_section_begin|>",),
        headers=("<|tool_call_begin|>functions.NAME:IDENTIFIER<|tool_call_argument_begin|>",),
        footers=("<|tool_call_end|>",),
        separator="",
        end="<|tool_calls_section_end|>",
        id_form="functions.{name}:{number}",
    ),
    ToolFormat(
        parser_names=("kimi_k3",),
        signature=(r"<\|open\|>", r"<\|sep\|>", r"\bargument\b"),
        openings=("<|open|>tools<|sep|>",),
        headers=('<|open|>call tool="NAME" index="IDENTIFIER"<|sep|>',),
        syntax=XmlSyntax(
            name_start='<|open|>argument key="',
            name_end='" type="',
            value_start='TYPE"<|sep|>',
            value_end="<|close|>argument<|sep|>",
            type_names=("string", "boolean", "number", "null", "object", "array"),
        ),
        footers=("<|close|>call<|sep|>",),
        separator="",
        end="<|close|>tools<|sep|>",
        has_text_after_end=True,  # the tag that closes its message
    ),
    ToolFormat(
        parser_names=("gemma4",),
        signature=(r"<\|tool_call>", r"<tool_call\|>"),
        openings=("<|tool_call>",),
        headers=("call:NAME{",),
        syntax=GEMMA,
        footers=("}<tool_call|>",),
        separator="<|tool_call>",
    ),
    ToolFormat(
        parser_names=("lfm2",),
        signature=(r"<\|tool_call_start\|>|List of tools: (\[|<\|tool_list_start\|>)",),  # some write no past calls
        openings=("<|tool_call_start|>",),
        starts=("[",),
        headers=("NAME(",),
        syntax=PYTHON,
        footers=(")",),
        separator=", ",
        end="]<|tool_call_end|>",
        has_text_after_end=True,
    ),
    ToolFormat(  # Apriel. Its instructions also speak of Hermes' tag.
        signature=(r"<tool_calls>\[", r'arguments\\?"'),
        openings=("<tool_calls>",),
        may_be_mentioned=True,
        starts=("[",),
        footers=("}", ', "id": "IDENTIFIER"}'),
        separator=", ",
        end="]</tool_calls>",
    ),
    HERMES,
    ToolFormat(
        parser_names=("llama3_json", "llama4_json"),
        signature=(r"\btools\b", '"parameters": ', "ipython"),
        openings=("<|python_tag|>",),
        opening_is_optional=True,
        headers=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "arguments": '),
    ),
    ToolFormat(  # since Mistral Small 3.2
        parser_names=("mistral",),
        signature=(r"\[TOOL_CALLS]", r"\[ARGS]"),
        openings=("[TOOL_CALLS]",),
        headers=("NAME[ARGS]", "NAME[CALL_ID]IDENTIFIER[ARGS]"),
        footers=("",),
        separator="[TOOL_CALLS]",
        id_length=9,
    ),
    ToolFormat(
        parser_names=("mistral",),
        signature=(r"\[TOOL_CALLS]",),
        openings=("[TOOL_CALLS]",),
        starts=("[",),
        footers=("}", ', "id": "IDENTIFIER"}'),
        separator=", ",
        end="]",
        id_length=9,
    ),
    ToolFormat(  # Granite 3. Granite 4 has Hermes' format.
        parser_names=("granite",),
        signature=(r"<\|tool_call\|>", r"<\|start_of_role\|>"),
        openings=("<|tool_call|>", "<tool_call>"),
        may_be_mentioned=True,
        starts=("[",),
        separator=", ",
        end="]",
    ),
    ToolFormat(  # gpt-oss
        parser_names=("openai",),
        signature=(r"<\|channel\|>", r"functions\."),
        openings=("<|channel|>commentary to=functions.",),
        first_openings=(" to=functions.",),
        headers=(
            "NAME <|constrain|>json<|message|>",
            "NAME json<|message|>",
            "NAME<|message|>",
            "NAME<|channel|>commentary <|constrain|>json<|message|>",
            "NAME<|channel|>commentary <|constrain|> json<|message|>",
            "NAME<|channel|>commentary json<|message|>",
        ),
        footers=("",),
    ),
    ToolFormat(  # Its template knows no tools, and is recognised by its default system message.
        parser_names=("smollm2",),
        signature=(r"SmolLM, trained by Hugging Face<\|im_end\|>",),
        openings=("<tool_call>",),
        may_be_mentioned=True,
        starts=("[",),
        separator=", ",
        end="]</tool_call>",
        # It was trained on calls alone. Unless it is asked to answer, it calls again or invents a result.
        result="Result: {}",
        after_results="\n\nNow answer my question in a plain sentence.",
    ),
)


def find_tool_format(template: str, parser_name: str | None = None) -> ToolFormat | None:
    """Return the format whose signature a chat template has, if any. `parser_name` overrides what it shows."""
    named = [candidate for candidate in TOOL_FORMATS if parser_name in candidate.parser_names]
    for candidate in named or TOOL_FORMATS:
        if all(re.search(pattern, template) for pattern in candidate.signature):
            return candidate
    return named[-1] if named else None
