"""The chat templates of published models, where they lie beside the project."""

import json
from datetime import datetime
from functools import cache
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from support.made_chats import DAY, with_parsed_arguments

PUBLISHED = Path(__file__).resolve().parents[3] / "shared/published"
# These fail on, or leave out, a call in the form that transformers documents.
TAKE_TEXT = ("DeepSeek-V3.1", "R1-0528-Qwen3-8B", "R1-Distill-Qwen")


def template_of(name):
    folder = PUBLISHED / name
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text()
    config = folder / "tokenizer_config.json"
    return json.loads(config.read_text()).get("chat_template") if config.exists() else None


def names(keep=lambda template: True):
    """For parametrize."""
    if not PUBLISHED.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip("the published files are absent"))]
    found = {path.name: template_of(path.name) for path in PUBLISHED.iterdir() if path.is_dir()}
    return sorted(name for name, template in found.items() if template and keep(template))


def as_wanted(name, messages):
    """The messages in the form that this model's template reads."""
    messages = with_parsed_arguments(messages)
    for message in messages:
        if "reasoning_content" in message and "message.thinking" in template_of(name):
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if name in TAKE_TEXT:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if name == "R1-Distill-Qwen":
                message["content"] = None
            if name == "gpt-oss-20b":
                call |= function
    return messages


@cache
def compile_template(source):
    """As transformers does, but that a template may change its own lists, as Kimi's does."""
    environment = _compile_jinja_template("").environment.overlay()
    environment.is_safe_attribute = lambda *_: True
    return environment.from_string(source)


def render(name, messages, **variables):
    """By Jinja2."""
    defaults = {
        "bos_token": "<|bos|>",
        "eos_token": "<|end|>",
        "tools": None,
        "add_generation_prompt": True,
        "strftime_now": datetime.fromisoformat(DAY).strftime,
    }
    template = compile_template(template_of(name))
    return template.render(messages=as_wanted(name, messages), **defaults | variables)
