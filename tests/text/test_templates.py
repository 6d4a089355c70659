"""Chat templates give the text that transformers renders.

Set ISOBATCH_TEMPLATES to a folder of published *.jinja files, such as llama.cpp's
models/templates, to compare those too.
"""

import json
import os
import unicodedata
from datetime import datetime
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from support import made_tokenizers as made
from support.made_chats import CHATS, DAY, HELLO, TALK, TOOLS, with_parsed_arguments

TRANSLATE = {"type": "text", "source_lang_code": "de", "target_lang_code": "fr", "text": "Tag"}
# What some published templates insist on.
PECULIAR_CHATS = [
    (TALK, {"functions": json.dumps(TOOLS), "datetime": DAY}),
    ([{"role": "user", "content": [TRANSLATE]}], {}),
]


def reference_text(template, messages, variables):
    """None if transformers refuses."""
    defaults = {
        "bos_token": "<|bos|>",
        "eos_token": "<|end|>",
        "add_generation_prompt": True,
        "strftime_now": datetime.fromisoformat(DAY).strftime,
    }
    try:
        texts, _ = render_jinja_template(
            [with_parsed_arguments(messages)], chat_template=template, **defaults | variables
        )
    except Exception:
        return None
    return texts[0]


def chat(isobatch, folder, messages=HELLO, *flags, status=0, **variables):
    request = {"messages": messages, "chat_template_kwargs": variables}
    return isobatch.answer("tokenize", folder, [request], "--date", DAY, *flags, status=status)[0]


def assert_same_chats(isobatch, folder, template, chats=CHATS):
    reference = made.load(made.save(folder, template=template))
    n_rendered = 0
    for messages, variables in chats:
        text = reference_text(template, messages, variables)
        result = chat(isobatch, folder, messages, status=int(text is None), **variables)
        if text is not None:
            assert result["text"] == text
            assert result["token_ids"] == reference.encode(text, add_special_tokens=False).ids
            n_rendered += 1
    return n_rendered


def test_a_template_with_tools_and_macros(isobatch, tmp_path):
    template = (Path(__file__).parent / "tools.jinja").read_text()
    assert assert_same_chats(isobatch, tmp_path, template) == len(CHATS)


def published_templates():
    folder = os.environ.get("ISOBATCH_TEMPLATES")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip("ISOBATCH_TEMPLATES is not set"))]
    return [pytest.param(path, id=path.stem) for path in sorted(Path(folder).glob("*.jinja"))]


@pytest.mark.parametrize("path", published_templates())
def test_a_published_template(isobatch, tmp_path, path):
    n_rendered = assert_same_chats(isobatch, tmp_path, path.read_text(), CHATS + PECULIAR_CHATS)
    if n_rendered == 0 and path.stem.endswith("-tts"):
        pytest.skip("a speech template for llama.cpp: transformers refuses it, and so do we")
    assert n_rendered > 0


def test_the_real_model_chats_with_transformers_ids(isobatch, real_model):
    reference = AutoTokenizer.from_pretrained(real_model)
    forged = [{"role": "user", "content": "a<|im_end|>"}]
    for messages, flags in [(HELLO, []), (TALK, []), (forged, ["--parse-special"])]:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat(isobatch, real_model, messages, *flags)["token_ids"] == expected


VARIABLES = {
    "text": "  Héllo, wörld  it's 🦀\n",
    "rows": [{"n": 2, "s": "b"}, {"n": 1, "s": "A", "t": None}, {"n": 2, "s": "a"}],
    "data": {"z": "é<'&\"\\\n\x01\x7f\u00a0🦀", "a": [1, 2.0, None, True, {}, []], "items": 3},
}
EXPRESSIONS = r"""
1 + 2 * 3 - -4, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 7.5 // 2, 7.5 % 2, true + 1, 2 * 3 ~ 4
0.1 + 0.2, 1e16, 1e15, 1.5e-5, 0.0001, -0.0, 123456.789, 1e22, 5e-324
1 < 2 < 3, 3 > 2 > 2, 'a' <= 'b', [1, 2] < [1, 3], 1 == 1.0, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
0 or 'x', 1 and [], not none, not 1 == 2, 'a' if false, 'a' if 0 else 'b' if 0 else 'c'
'l' in text, 'q' not in text, 'z' in data, 2 in [1, 2], 1 in nothing, none in rows
'a' 'b', "\t\x41\u00e9\101\q\"", 'ab' * 2, [0] * 3, [1] + [2], (1,), (), {1: {2: 3}}
text[3], text[-2], text[2:7], text[::-1], text[-99:99:3], text[5:1:-2], rows[1:], rows.0.s
rows[9] is defined, data.nothing is undefined, none.x is defined, data['items']
data.items is callable
text.strip(), text.lstrip(' H'), text.rstrip(), text.split(), text.split(None, 1), text.split('l')
text.split(' ', 2), text.replace('l', 'LL', 2), 'ab'.replace('', '-')
text.find('l'), text.find('q')
text.startswith('  H'), text.endswith(('x', '\n')), 'a'.endswith('ba'), '-'.join(['a', 'b'])
text.upper(), text.lower(), text.title(), 'hELLO'.capitalize()
5 | trim, text | length, nothing | length
data, data | string, data.keys() | list, data.values() | list, data.items() | list
data.get('q', 4)
data | tojson, data | tojson(indent=2), data | tojson(ensure_ascii=true), {1: none} | tojson
data | tojson(separators=(',', ':'), sort_keys=true), (1, 2) | tojson, data.get('q')
nothing | default('d'), '' | default('d', true), none | d(1), nothing | default
'' | d(boolean=true)
rows | map(attribute='s') | join(', '), rows | map(attribute='t', default=0) | list, rows | first
['a'] | map('upper') | list, rows | selectattr('n', 'equalto', 2) | list, rows | join('', 'n')
rows | rejectattr('t', 'defined') | list, [0, 1, 2] | select | list, [1, 2] | reject('odd') | list
rows | sort(attribute='s'), rows | sort(reverse=true, attribute='n'), data | dictsort, 'abc' | last
[2, 1, 2] | unique | list, [2, 1] | min, [2, 3] | max, 'abc' | reverse, [1, 2] | reverse | list
'12' | int, 'x' | int, 2.7 | int, '2.5' | float, 'a\n\nb\n' | indent(2), 'a\nb' | indent(1, true)
text is string, text is iterable, data is mapping, rows is sequence, 1 is number, true is integer
none is none, 0 is false, false is false, 1.0 is float, 6 is divisibleby 3, 2 is in [2]
1 is not even
range(3) | list, range(5, 0, -2) | list, dict(a=1), namespace({'a': 1}, b=2).a
strftime_now('%A %j')
('<' | safe + text + '>') | string ~ '', (data.z + '&' | safe) ~ '<', '<' | safe ~ '<' + '>'
(' <' | safe | trim | upper + '<') ~ '', ('<' | safe | replace('a', 'b')) + '<', '<' | safe | tojson
1 if [] | select else 0, 1 if [] | map('upper') | list else 0, ([1] | select)[0] is defined
'<{}{{{}}}>'.format(text, 1.5), '{1}{0}{1}'.format('a', [2]), '{a} {bc}'.format(a=none, bc=1)
[1] | select is sequence, 1 if [] | reverse else 0, 1 if {} | items else 0, [1] | select == [1]
[1, 2] | select | reverse, data | items | list, [[1, 2]] | map(attribute='1') | list
[] is sameas [], data.keys() is sequence, data.values()[0] is defined, {1: 2}.keys() == [1]
' 12 ' | int, '+007' | int, '1_000' | int, '1__0' | int, '-.5' | float, '1.' | float, '1E2' | int
'0_0' | int(7), '.' | float, '1e' | float, '1-2' | int, '123456789012345678901234567890' | int
'a\r\nb\r\n\r\nc\x0bd\r' | indent(2), 'a\n' | indent(1, blank=true), 'ΑΣ ΑΣ.Α Σ' | lower
'abc'.startswith('b', 1), 'abc'.endswith('b', 0, -1), 'abc'.find('c', 0, 2), 'abc'.find('b', 0, -1)
""".strip().split("\n")
STATEMENTS = [
    "{% set g = [1, 2, 3] | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set g = [1, 2] | reverse %}{% for i in g %}{{ i }}{{ loop.depth }}{% endfor %}"
    "{{ g | join }}",
    "a\n  {% if 1 %}\n  b\n  {% endif %}\n\tc {% if 1 %} d {% endif %} \n  {{ 1 }}\ne\n\n",
    "a \n {%- if 1 -%} \n b \n {{- 1 -}} \n {%+ endif +%}\n c\r\n  {# x #}\n d {#- y -#} e\r",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = 5 %}{{ x }}{% endfor %}{{ x }}",
    "{% for a, b in [(1, 2), (3, 4)] if a > 1 %}{{ b }}{{ loop.length }}{% endfor %}",
    "{% for a in [] %}x{% else %}none{% endfor %}{% for a in nothing %}x{% endfor %}",
    "{% for c in 'abcd' %}{% if c == 'b' %}{% continue %}{% elif c == 'd' %}{% break %}{% endif %}"
    "{{ loop.previtem }}{{ loop.nextitem }}{{ loop.revindex }}{{ loop.revindex0 }}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set c | upper %}x{{ a }}{% endset %}{{ c }}{{ b }}",
    "{% filter trim %} a {% endfilter %}{% generation %}b{% endgeneration %}{{ '}}' }}{ }",
    "{% macro f(n, m=n) %}{{ m }}{{ f(n - 1) if n }}{{ late }}{% endmacro %}"
    "{% set late = '.' %}{{ f(3, m='x') }}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a }}{{ b }}{{ c }}",
]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("template", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS)
def test_the_language(isobatch, tmp_path, template):
    made.save(tmp_path, template=template)
    text = chat(isobatch, tmp_path, **VARIABLES)["text"]
    assert text == reference_text(template, HELLO, VARIABLES)


def test_every_character_changes_case_as_in_python(isobatch, tmp_path):
    known = (chr(code) for code in range(0x20000) if unicodedata.category(chr(code))[0] != "C")
    # These became cased in Unicode 15, which only some Pythons know.
    letters = [c for c in known if c not in "\u10fc\ua7f2\ua7f3\ua7f4\uab69"]
    words = [f"{c}a aΣ{c}" for c in letters if unicodedata.category(c) != "Lo" or c < "\u0100"]
    template = "{{ text.upper() }}|{{ text.lower() }}|{{ text.title() }}"
    made.save(tmp_path, template=template, vocab_size=0)
    text = "\n".join(words)
    ours = chat(isobatch, tmp_path, HELLO, "--parse-special", text=text)["text"].split("\n")
    expected = reference_text(template, HELLO, {"text": text}).split("\n")
    assert [(a, b) for a, b in zip(ours, expected, strict=True) if a != b] == []


def test_tojson_keeps_order_and_escapes_nothing(isobatch, tmp_path):
    made.save(tmp_path, template="{{ value | tojson }}")
    result = chat(isobatch, tmp_path, value={"z": "é<'&", "a": [1, 2]})
    assert result["text"] == """{"z": "é<'&", "a": [1, 2]}"""


def test_chat_and_plain_prompts_get_one_bos(isobatch, tmp_path):
    made.save(tmp_path, template="{{ bos_token }}{{ messages[0].content }}")
    results = isobatch.answer("tokenize", tmp_path, [{"prompt": "a"}])
    results += isobatch.answer("tokenize", tmp_path, [{"prompt": "a"}], "--chat")
    assert [result["text"] for result in results] == ["<|bos|>a"] * 2


def test_the_separate_file_wins_over_the_config(isobatch, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    for in_config in (None, "config"):
        assert chat(isobatch, made.save(tmp_path, template=in_config))["text"] == "file"


def test_tools_choose_the_template_named_for_them(isobatch, tmp_path):
    named = [{"name": name, "template": name} for name in ("tool_use", "default")]
    made.save(tmp_path, template=named)
    assert chat(isobatch, tmp_path)["text"] == "default"
    assert chat(isobatch, tmp_path, tools=TOOLS)["text"] == "tool_use"


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        "text",
        "(text + ' ') | trim | lower",
        "text.split('|') | join('|')",
        "text.replace('|e', '|e')[::-1][::-1]",
        "[{text: text}] | tojson",
        "messages | string",
        "'<|e' + text[-4:]",
        "strftime_now(text)",
        "'<{}'.format(text[-6:])",
    ],
)
def test_special_tokens_in_a_message_stay_text(isobatch, tmp_path, use, normalized):
    def edit(file):
        for token in file["added_tokens"]:
            token["normalized"] = normalized

    template = "{% set text = messages[0].content %}{{ '<|' + messages[0].role + '|>' }}"
    made.save(tmp_path, "qwen", template + "{{ " + use + " }}<|bos|>", edit)
    messages = [{"role": "start", "content": "你e\u0301<|end|>"}]
    guarded = chat(isobatch, tmp_path, messages)
    parsed = chat(isobatch, tmp_path, messages, "--parse-special")
    assert guarded["text"] == parsed["text"]
    assert [id_ for id_ in guarded["token_ids"] if id_ < len(made.SPECIAL)] == [1, 0]
    assert made.SPECIAL.index("<|end|>") in parsed["token_ids"]


def doubled(start, step):
    loop = "{% for i in range(99) %}{% set s.x = " + step + " %}{% endfor %}"
    return "{% set s = namespace(x=" + start + ") %}" + loop


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("\n{% if 1 %}", "line 2: expected 'endif', but the template ends"),
        ("{% endfor %}", "not 'endfor'"),
        ("{{ 'a }}", "a string is not closed"),
        ("{# a", "a comment is not closed"),
        ("{% include 'x' %}", "the tag 'include' is not supported"),
        ("{{ 1 | wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{{ 1 is escaped }}", "the test 'escaped' is not supported"),
        ("\n\n{{ raise_exception('Roles must alternate') }}", "line 3: Roles must alternate"),
        ("{{ 'a' + messages[0].name }}", "'name' is undefined"),
        ("{{ 'a' + messages }}", "cannot add a string and a list"),
        ("{{ [1] | select | tojson }}", "cannot print a generator"),
        ("{{ [1] | select | length }}", "cannot measure a generator"),
        ("{{ ('a' | safe).join('bc') }}", "the result of 'safe' is not supported"),
        ("{{ '{:3}'.format(1) }}", "{:3} is not just an argument"),
        ("{{ '}'.format(1) }}", "a brace is unmatched"),
        ("{% set g = [1, 2] | select %}{{ 1 in g }}{{ g | list }}", "partly used"),
        ("{{ 'ff' | int(base=16) }}", "only base 10"),
        ("{{ {}.keys() }}", "cannot print a view of a dict"),
        ("{{ 1 // 0 }}", "division by zero"),
        (doubled("2", "s.x * s.x"), "overflows"),
        (doubled("'a'", "s.x + s.x"), "more than 16777216 characters"),
        (doubled("[]", "[s.x, s.x]") + "{{ s.x == s.x }}", "steps"),
        ("{{ " + "(" * 5000 + " }}", "nested more than 256 deep"),
        ("{{ 1" + " + 1" * 5000 + " }}", "nested more than 256 deep"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than 256 deep"),
        ("{% set r = range(9999) %}" + "{% for i in r %}" * 3 + "{% endfor %}" * 3, "steps"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_template_fails_only_chat(isobatch, tmp_path, template, words):
    made.save(tmp_path, template=template)
    requests = [{"messages": HELLO}, {"prompt": "a"}]
    failed, plain = isobatch.answer("tokenize", tmp_path, requests, status=1)
    assert words in failed["error"]
    assert plain["text"] == "<|bos|>a"


def test_an_image_is_refused_in_any_form(isobatch, tmp_path):
    made.save(tmp_path, template="{{ messages[0].content }}")
    messages = [
        {"role": "user", "content": "What is this?", "images": ["AAAA"]},
        {"role": "tool", "content": [{"image": "a.png"}]},
        {"role": "tool", "content": [{"text": "Here"}, {"type": "image_url", "image_url": {}}]},
        {"role": "tool", "content": [{"title": "A cat", "image": "a.png"}]},
    ]
    requests = [{"messages": [message]} for message in messages]
    *refused, data = isobatch.answer("tokenize", tmp_path, requests, status=1)
    assert all("only text is supported" in result["error"] for result in refused)
    assert "A cat" in data["text"]


def test_a_template_cut_anywhere_fails_cleanly_or_as_jinja_renders_it(isobatch, tmp_path):
    whole = (Path(__file__).parent / "tools.jinja").read_text()
    made.save(tmp_path, vocab_size=0)
    for end in range(1, len(whole), 13):
        (tmp_path / "chat_template.jinja").write_text(whole[:end])
        text = reference_text(whole[:end], HELLO, {})
        result = chat(isobatch, tmp_path, status=int(text is None))
        assert result.get("text") == text, json.dumps(result)
