"""JSON Schema, against the jsonschema package and the JSON Schema Test Suite."""

import json
import os
import random
from decimal import Decimal
from pathlib import Path

import pytest

from support import rules
from support.rules import closed, is_valid, string


def rule_of(schema):
    return {"type": "json_schema", "json_schema": schema}


def accepts(follower, schema, values):
    return follower.accepts(rule_of(schema), [json.dumps(v, ensure_ascii=False) for v in values])


SCALARS = [None, True, False, -2, 0, 1, 2, 3, 6, 0.5, 2.5, "", "a", "b", "ab", "é", "abc"]


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in ("a", "b", "ab") if rng.random() < 0.5}
    return rng.choice(SCALARS)


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def keys():
        return sorted(rng.sample(["a", "b"], rng.randint(1, 2)))

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    counts = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        lambda: {"type": rng.sample(types, rng.randint(1, 3))},
        lambda: {"type": rng.choice(types)},
        lambda: {"enum": [random_value(rng, rng.random() < 0.2) for _ in range(4)]},
        lambda: {"const": random_value(rng, 1)},
        lambda: {rng.choice(counts): rng.randrange(3)},
        lambda: {rng.choice(bounds): rng.choice([-2, 0, 0.5, 2, 3])},
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {"pattern": rng.choice(["^a", "b$", r"^\w*$", r"\W"])},
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {"a": ["b"]}},
    ]
    if depth:
        makers += [
            lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): several()},
            lambda: {
                rng.choice(["not", "items", "additionalProperties", "propertyNames"]): inner()
            },
            lambda: {"properties": {key: inner() for key in keys()}},
            lambda: {"patternProperties": {rng.choice(["^a", "b"]): inner()}},
            lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
            lambda: {rng.choice(["items", "additionalProperties"]): {"$ref": "#"}},
        ] * 2
    return {k: v for _ in range(rng.randint(1, 3)) for k, v in rng.choice(makers)().items()}


@pytest.mark.parametrize("n_schemas", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_random_schemas_accept_no_invalid_value_and_most_valid_ones(follower, n_schemas):
    rng = random.Random(n_schemas)
    n_valid = n_accepted = 0
    for _ in range(n_schemas):
        schema = random_schema(rng, 2)
        values = SCALARS + [random_value(rng) for _ in range(25)]
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        outcome = follower.follow(rule_of(schema), texts)
        for value, text in zip(values, outcome["texts"], strict=False):
            valid = is_valid(schema, value)
            assert valid or not text["accepted"], (schema, value)
            n_valid, n_accepted = n_valid + valid, n_accepted + text["accepted"]
    assert n_accepted > 0.97 * n_valid > 10 * n_schemas


def test_bounds_on_numbers_are_exact(follower):
    rng = random.Random(2)
    bounds = [0, 1, -1, 9, 10, 99, -100, 0.1, -0.25, 12.075, 1e-7, 2**53 - 1, 2**63 - 1, -(2**63)]
    for bound in bounds:
        near = [bound + step for step in (0, 1, -1, 9, -10, 0.5, -0.01, 1e-9, -1e-9)]
        values = [v for v in near if abs(v) < 1e14 or isinstance(v, int)] + [0, -bound, 10 * bound]
        values += [rng.randint(-200, 200) for _ in range(5)]
        texts = [f"{Decimal(str(value or 0)):f}" for value in values]
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            schema = {keyword: bound}
            expected = [is_valid(schema, json.loads(text)) for text in texts]
            assert follower.accepts(rule_of(schema), texts) == expected, (schema, texts)
    # A reader would round these to the bound.
    nearly = ["0.99999999999999999999", "0.1000000000000000000001", "0.5"]
    schema = {"exclusiveMinimum": 0.1, "exclusiveMaximum": 1}
    assert follower.accepts(rule_of(schema), nearly) == [False, False, True]


@pytest.mark.parametrize("step", ["0.01", "0.05", "0.125", "0.3", "2.5", "0.0000001", "7", "1200"])
def test_multiples_are_exact_as_decimals(follower, step):
    rng, unit = random.Random(step), Decimal(step)
    values = [unit * rng.randint(-3000, 3000) / rng.choice([1, 1, 2, 10]) for _ in range(200)]
    texts = [f"{value.normalize():f}" for value in values]
    accepted = follower.accepts(rule_of({"multipleOf": json.loads(step)}), texts)
    assert accepted == [value % unit == 0 for value in values]


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


@pytest.mark.parametrize(
    "items",
    [
        string(),
        string(maxLength=1),
        {"type": ["integer", "string"], "minimum": 0},
        {"enum": [*"abcdefghijklm", "", "ab", 1]},
    ],
)
def test_unique_items_are_those_that_differ(follower, items):
    rng = random.Random(3)
    pool = ["", "a", "b", "ab", "é", 'a"', "a,", "\n", 1, 12, -1]
    pool = [value for value in pool if is_valid(items, value)]
    lists = [rng.choices(pool, k=rng.randrange(6)) for _ in range(150)]
    schema = unique(items, minItems=2, maxItems=4)
    assert accepts(follower, schema, lists) == [is_valid(schema, one) for one in lists]
    assert follower.accepts(rule_of(schema), [r'["a","\u0061"]', '["a","b"]']) == [False, True]


def test_unique_items_run_out_but_not_in_a_long_list(follower):
    two = rule_of(unique(string(pattern="^[ab]$")))
    texts = [follower.tokenizer.encode(t, add_special_tokens=False).ids for t in ('["a', '["b","a')]
    comma = follower.tokenizer.token_to_id('",')
    assert [comma in follower.allowed(two, ids)[0] for ids in texts] == [True, False]
    words = [f"word {i}" for i in range(600)]
    assert accepts(follower, unique(string()), [words, [*words, "word 3"]]) == [True, False]


def test_values_as_programs_write_them(follower):
    owner = rules.Owner(
        name="é🦀\n", pet=rules.Dog(kind="dog", weight=1.5, colours=set(rules.Colour))
    )
    owner.friends = [rules.Owner(name="a", pet=rules.Cat(kind="cat", lives=9), born="2024-02-29")]
    value = owner.model_dump(mode="json")
    texts = [owner.model_dump_json(), json.dumps(value), json.dumps(value, indent=4)]
    assert follower.accepts(rule_of(rules.SCHEMAS["pydantic-owner"]), texts) == [True] * 3
    wrong = [texts[0].replace(*pair) for pair in (("2024", "2023"), ("9", "10"), ("1.5", "0"))]
    assert follower.accepts(rule_of(rules.SCHEMAS["pydantic-owner"]), wrong) == [False] * 3


def test_white_space_is_bounded(follower):
    texts = ["[ 1,\n\t2\n]", "[  1]", "[\n\n1]", "[\n" + " " * 49 + "1]", " []", "[] "]
    assert follower.accepts(rule_of({}), texts) == [True] + [False] * 5


def test_a_listed_key_cannot_return_in_another_spelling(follower):
    texts = ['{"a":1,"b":"x"}', '{"a":1,"a":"x"}', r'{"a":1,"\u0061":"x"}']
    schema = {"properties": {"a": {"type": "integer"}}}
    assert follower.accepts(rule_of(schema), texts) == [True, False, False]


def test_recursion_that_cannot_end_is_never_entered(follower):
    endless = closed(again={"$ref": "#/$defs/endless"})
    schema = {"$defs": {"endless": endless}, "anyOf": [endless, {"type": "null"}]}
    assert follower.follow(rule_of(schema), ["{"])["texts"][0]["allowed"] == 0


def test_wide_and_deep_schemas_work(follower):
    wide = {"properties": {f"key{i}": {"maximum": i} for i in range(3000)}}
    assert accepts(follower, wide, [{"key7": 7, "key2999": 1}, {"key2998": 2999}]) == [True, False]
    labels = {"enum": [f"label {i}" for i in range(20_000)]}
    assert accepts(follower, labels, ["label 19999", "label 20000"]) == [True, False]
    ambiguous = {
        "anyOf": [{"items": {"$ref": "#"}, "maxItems": n, "type": "array"} for n in (1, 2)]
    }
    texts = ["[" * 100 + "]" * n for n in (100, 99)]
    assert follower.accepts(rule_of(ambiguous), texts) == [True, False]


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
CHAIN = {str(i): closed(a={"$ref": f"#/$defs/{i + 1}"}) for i in range(2000)}
PAIRS = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]


@pytest.mark.parametrize(
    ("cause", "schema"),
    [
        ("contains", {"contains": {"type": "null"}}),
        ("uniqueItems", {"items": {"type": "number"}, "uniqueItems": True}),
        ("multipleOf", {"multipleOf": 0.1234}),
        ("$dynamicRef", {"$dynamicRef": "#a"}),
        ("unevaluatedProperties", {"allOf": [{}], "unevaluatedProperties": False}),
        ("minProperties", {"minProperties": 3}),
        ("propertyNames", {"not": {"propertyNames": {"maxLength": 1}}}),
        ("format", string(format="regex")),
        ("pattern", string(pattern=r"(a)\1")),
        ("prefixItems", DRAFT_7 | {"prefixItems": [{}]}),
        ("https://example.com/a", {"$ref": "https://example.com/a"}),
        ("#/$defs/a", {"$ref": "#/$defs/a"}),
        ("$ref leads back", {"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        ("type must be", {"type": "str"}),
        ("required must be", {"properties": {"a": {"required": True}}}),
        ("maxLength must be", {"maxLength": "3"}),
        ("no output can satisfy", closed(a={"$ref": "#"})),
        ("no output can satisfy", {"type": "integer", "minimum": 1.1, "maximum": 1.9}),
        ("no output can satisfy", unique(string(pattern="^[ab]{2}$"), minItems=5)),
        ("too deep", {"$defs": CHAIN | {"2000": {}}, "$ref": "#/$defs/0"}),
        ("cases", {"type": "null", "allOf": PAIRS}),
        ("too large", {"allOf": PAIRS}),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(follower, cause, schema):
    assert cause in follower.follow(rule_of(schema))["error"]


@pytest.mark.parametrize("draft", ["draft4", "draft6", "draft7", "draft2019-09", "draft2020-12"])
def test_the_json_schema_test_suite(follower, draft):
    if "JSON_SCHEMA_TEST_SUITE" not in os.environ:
        pytest.skip("set JSON_SCHEMA_TEST_SUITE to a checkout of json-schema-org's repository")
    folder = Path(os.environ["JSON_SCHEMA_TEST_SUITE"], "tests", draft)
    named = {"$schema": f"http://json-schema.org/draft-0{draft[-1]}/schema#"}
    wrong, n_valid, n_accepted, n_invalid = [], 0, 0, 0
    for path in [*folder.glob("*.json"), *folder.glob("optional/format/*.json")]:
        for group in json.loads(path.read_text()):
            schema, tests = group["schema"], group["tests"]
            schema = named | schema if isinstance(schema, dict) else schema
            texts = [json.dumps(test["data"], ensure_ascii=False) for test in tests]
            texts = [text.encode(errors="backslashreplace").decode() for text in texts]
            outcomes = follower.follow(rule_of(schema), texts)["texts"]
            n_valid += sum(test["valid"] for test in tests)
            n_invalid += sum(not test["valid"] for test in tests)
            for test, outcome in zip(tests, outcomes, strict=False):
                n_accepted += outcome["accepted"]
                if outcome["accepted"] and not test["valid"]:
                    wrong.append((path.name, group["description"], test["data"]))
    print(f"{draft}: {n_accepted} of {n_valid} valid accepted, {len(wrong)} of {n_invalid} invalid")
    assert wrong == []
    assert n_accepted > 0.6 * n_valid
