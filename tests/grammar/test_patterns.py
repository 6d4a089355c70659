"""Masks against the regex package's partial matches, and composed rules against written texts."""

import codecs
import json
import random

import pytest
import regex

from support import made_tokenizers, rules


def bytes_of_tokens(tokenizer):
    """Of all but the special ones."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(moved)}
    added = tokenizer.get_added_tokens_decoder()
    return {
        index: text.encode() if index in added else bytes(alphabet[letter] for letter in text)
        for text, index in tokenizer.get_vocab().items()
        if not (index in added and added[index].special)
    }


def is_whole(text):
    return codecs.utf_8_decode(text, "replace", True)[0].encode() == text


# These reach each way of starting a mask: none, all plain tokens, and those up to a length.
LENGTHS = ["[\0-\U0010ffff]*", r'[^"]{3,30}"a?', r"[^<]{0,19}ab", r"[^\n]{1,5}\n[^\n]{0,26}"]


@pytest.mark.parametrize("pattern", [p for p in rules.PATTERNS if "(?=" not in p] + LENGTHS)
def test_a_mask_has_just_the_tokens_that_can_lead_to_a_match(follower, pattern):

    rule, expected = {"type": "regex", "pattern": pattern}, regex.compile(pattern)
    whole = {
        t: text.decode()
        for t, text in bytes_of_tokens(follower.tokenizer).items()
        if is_whole(text)
    }
    rng = random.Random(0)
    for _ in range(4):
        ids, text = [], ""
        while len(ids) < 12:
            allowed, is_satisfied = follower.allowed(rule, ids)
            fitting = {t for t in whole if expected.fullmatch(text + whole[t], partial=True)}
            assert set(allowed) & set(whole) == fitting, repr(text)
            assert is_satisfied == bool(expected.fullmatch(text))
            if not fitting:
                break
            ids.append(rng.choice(sorted(fitting)))
            text += whole[ids[-1]]


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", "[^a]", ".", "é", "[b-é]", "c", "()"])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    loop = rng.choice(["*", "+", "?", "{2}", "{1,3}", "{2,}", "*?"])
    has_assertion = any(mark in one for mark in ("(?=", "(?!", "$"))
    forms = [one + other, one + other, f"({one}|{other})", f"(?={other}){one}", f"(?!{other}){one}"]
    return rng.choice(
        [*forms, f"({one}$|{other})", *[f"({one}){'?' if has_assertion else loop}"] * 3]
    )


def test_random_patterns_match_what_the_regex_package_matches(follower):
    rng = random.Random(1)
    texts = sorted({"".join(rng.choices("aabcé", k=rng.randrange(6))) for _ in range(80)})
    n_matches = 0
    for _ in range(150):
        pattern = random_pattern(rng, 3)
        start = rng.choice(["", "^", "(^|c)"])
        searched = {"type": "json_schema", "json_schema": {"pattern": start + pattern}}
        for rule, written, expected in (
            ({"type": "regex", "pattern": pattern}, texts, regex.compile(pattern).fullmatch),
            (searched, [f'"{text}"' for text in texts], regex.compile(start + pattern).search),
        ):
            outcome = follower.follow(rule, written)
            accepted = [each["accepted"] for each in outcome["texts"]] or [False] * len(texts)
            assert "no output can satisfy" in outcome.get("error", "no output can satisfy"), pattern
            assert accepted == [bool(expected(text)) for text in texts], rule
            n_matches += sum(accepted)
    assert n_matches > 2000


def test_only_utf8_is_allowed_though_a_token_be_part_of_a_character(follower):
    ids = {text: token for token, text in bytes_of_tokens(follower.tokenizer).items()}
    texts = [
        b"\xc3\xa9",
        b"\xf4\x8f\xbf\xbf",
        b"\xc3",
        b"\xc0\x80",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xff\0\0\1",
    ]
    split = [[ids[bytes([byte])] for byte in text] for text in texts]
    for rule in ({"type": "regex", "pattern": ".*"}, rules.ANY_TEXT):
        assert follower.accepts(rule, split) == [True] * 2 + [False] * 5


@pytest.mark.parametrize("name", rules.COMPOSED)
def test_a_composed_rule_takes_its_text_and_no_start_of_it(follower, name):
    rule, text = rules.COMPOSED[name]
    cut = text[:10] if name == "triggered" else text[:-1]
    assert follower.accepts(rule, [text, cut]) == [True, False]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("xml", "<b>", "</parameter>"),
        ("xml", "true", '"true"'),
        ("xml", '"y"', "y"),
        ("token-quotes", "[1,2]", "[1, 2]"),
        ("call", "True", "true"),
        ("call", "\\'", "'"),
        ("triggered", "<g>", "<fg>"),
        ("triggered", ">1<", ">2<"),
        ("separated", "(a,", "(a],a"),
        ("channels", "abab", "abababab"),
    ],
)
def test_a_composed_rule_refuses_a_changed_text(follower, name, old, new):
    rule, text = rules.COMPOSED[name]
    assert old in text
    assert follower.accepts(rule, [text.replace(old, new)]) == [False]


def test_a_special_token_and_its_name_are_told_apart(follower):
    token = [made_tokenizers.SPECIAL.index("<|end|>")]
    name = [follower.tokenizer.token_to_id(letter) for letter in "<|end|>"]
    assert follower.accepts(rules.text("<|end|>"), [token, name]) == [True, False]
    assert follower.accepts({"type": "choice", "choice": ["<|end|>"]}, [token, name]) == [
        False,
        True,
    ]
    assert follower.accepts(rules.ANY_TEXT, [token, name]) == [True, True]
    without = rules.ANY_TEXT | {"excludes": ["<|end|>"]}
    assert follower.accepts(without, [token, name]) == [False, False]


def test_a_long_text_outlasts_what_the_matcher_keeps(follower):
    schema = {"items": {"maxLength": 9000}}
    texts = [json.dumps(["x7" * n, 1]) for n in (4500, 4501)]
    rule = {"type": "json_schema", "json_schema": schema}
    assert follower.accepts(rule, texts) == [True, False]


def test_a_pattern_under_a_long_least_length_stays_within_the_limit(follower):
    schema = {"pattern": "fox", "minLength": 800, "maxLength": 5000}
    texts = [json.dumps("a fox " * n) for n in (134, 133)]
    assert follower.accepts({"type": "json_schema", "json_schema": schema}, texts) == [True, False]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", r"\1 is not supported"),
        (r"\bword", r"\b is not supported"),
        ("(?<=a)b", "lookbehind"),
        ("(?i)a", "a flag"),
        ("((?!ab).)*", "inside a loop"),
        ("(a", "not closed"),
        ("[a", "not closed"),
        ("a)", "closes no group"),
        ("a**", "nothing to repeat"),
        ("a{3,2}", "a count"),
        ("[z-a]", "backwards"),
        (r"\p{Han}", "general category"),
        ("(?=a)b", "no output can satisfy"),
        ("(" * 2000 + ")" * 2000, "too deep"),
        ("(?=[ab]*a[ab]{40}$)[ab]*b[ab]{40}", "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_enforced_is_refused_by_name(follower, pattern, cause):
    assert cause in follower.follow({"type": "regex", "pattern": pattern})["error"]
