"""Conversations that take a chat template through most of its branches."""

import json

DAY = "2031-02-03"
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Où?", "enum": ["Zürich", "a'b"]},
        "days": {"type": "number", "description": "How many", "default": 1.5},
    },
    "required": ["city"],
}
TOOL = {"name": "weather", "description": 'Says "if" it rains', "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}
HELLO = [{"role": "user", "content": " Héllo 🦀\n"}]
TALK = [
    {"role": "system", "content": "Be brief. /quiet"},
    *HELLO,
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHi."},
    {"role": "user", "content": "Rain?"},
]


def with_calls(call):
    calls = [{"type": "function", "id": "call12345", "function": call}] * 2
    reply = {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "wet"}
    return [*TALK, {"role": "assistant", "content": "", "tool_calls": calls}, reply, reply]


CHATS = [
    (HELLO, {}),
    (TALK, {"enable_thinking": False, "thinking": False}),
    (TALK[:3], {"add_generation_prompt": False}),
    (HELLO, {"tools": TOOLS}),
    (with_calls(CALL), {"tools": TOOLS}),
    (with_calls(CALL | {"arguments": '{"city": "Bern"}'}), {"tools": TOOLS}),
]


def with_parsed_arguments(messages):
    """As transformers wants them. isobatch also takes a tool's arguments as JSON text."""

    def parse(item):
        is_text = isinstance(item.get("arguments"), str)
        return item | {"arguments": json.loads(item["arguments"])} if is_text else item

    return json.loads(json.dumps(messages), object_hook=parse)
