"""Schemas, patterns and composed rules, and a way to follow texts through them without a model."""

import datetime
import enum
import fractions
import json
import subprocess
import uuid
from typing import Annotated, Literal

import jsonschema
from pydantic import BaseModel, ConfigDict, Field, IPvAnyInterface


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'gr"een\n'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=99.5)
    colours: set[Colour] = set()


class Owner(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(min_length=1, max_length=5)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    friends: list["Owner"] = Field([], max_length=2)
    born: datetime.date | None = None


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")
    key: uuid.UUID
    when: datetime.datetime
    place: tuple[int, bool]
    counts: dict[Colour, Annotated[int, Field(multiple_of=7, ge=-50)]]


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    tags: set[Annotated[str, Field(pattern="^[ab]{0,2}$")]] = Field(min_length=3)
    codes: set[Annotated[int, Field(ge=8, le=12)]]
    share: fractions.Fraction
    host: IPvAnyInterface


def closed(**properties):
    """As OpenAI's strict mode has it."""
    return {"type": "object", "properties": properties, "required": list(properties)} | {
        "additionalProperties": False
    }


def string(**keywords):
    return {"type": "string", **keywords}


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
SAFE = 2**53 - 1
SCHEMAS = {
    "pydantic-owner": Owner.model_json_schema(),
    "pydantic-record": Record.model_json_schema(),
    "pydantic-order": Order.model_json_schema(),
    "zod": {"$schema": "http://json-schema.org/draft-07/schema#"}
    | closed(
        mail=string(format="email", pattern=ZOD_EMAIL, maxLength=14),
        count={"type": "integer", "minimum": -SAFE, "maximum": SAFE},
        again={"$ref": "#/properties/count"},
        pair={"type": "array", "items": [{"const": 1.5}, {"type": "null"}], "maxItems": 2},
        absent={"anyOf": [{"not": {}}, {"type": "boolean"}]},
    ),
    "strict": closed(
        unit={"type": ["string", "null"], "enum": ["F", "C", None]},
        children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    ),
    "anything": {},
    "decimal": string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
    "formats": closed(**{name: string(format=name) for name in ("time", "ipv4", "ipv6")}),
    "numbers": closed(
        open={"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.10001},
        negative={"type": "number", "minimum": -20, "exclusiveMaximum": 0},
        halves={"type": "number", "multipleOf": 0.25, "minimum": -3, "maximum": 1e3},
        round={"type": "integer", "multipleOf": 1200, "exclusiveMinimum": 5, "maximum": 1e6},
        broken={"type": "number", "not": {"type": "integer"}},
    ),
    "keys": {
        "type": "object",
        "properties": {"ab": {"type": "integer"}, "b": False, "é\n": {"const": {"x": [1, {}]}}},
        "patternProperties": {"^a": {"minimum": 3}, "b$": {"type": ["null", "integer"]}},
        "additionalProperties": {"type": "boolean"},
        "propertyNames": {"maxLength": 2},
        "minProperties": 2,
        "maxProperties": 3,
    },
    "logic": {
        "type": "object",
        "properties": {name: {"enum": [1, 2, "x"]} for name in "abcd"},
        "additionalProperties": False,
        "oneOf": [{"required": ["a"]}, {"required": ["b"], "properties": {"b": {"minimum": 2}}}],
        "if": {"properties": {"c": {"const": "x"}}},
        "then": {"required": ["d"]},
        "else": {"not": {"required": ["d"]}},
        "dependentRequired": {"a": ["c"]},
    },
    "overlap": {
        "oneOf": [string(maxLength=3), string(pattern=r"^\w"), {"type": "integer"}, {"minimum": 2}]
    },
    "classes": string(pattern=r"^\W\D\S[^\w\s].é?$", minLength=5),
}
PATTERNS = [
    r"(yes|no|maybe){1,3}",
    r"[-+]?[0-9]{1,3}(\.[0-9]{2})?",
    r"[a-zé你🦀 ]{2,20}[.!]",
    r'[^"\\\n]{0,18}"',
    r"(?!ab)(?=.{2,4}$)[abc]*",
    r"(?P<word>\x41\u00e9|\t)+?\]{,|a{2}",
    r"\p{Lu}\p{Ll}{0,2}",
]


def text(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def arguments(notation):
    days = {"type": "array", "items": {"type": "integer"}}
    schema = closed(city=string(), Metric={"type": "boolean"}, days=days, at=closed(x=string()))
    return {"type": "json_schema", "json_schema": schema, "notation": notation}


ANY_TEXT = {"type": "any_text"}
BARE = {"bare_keys": True, "spaces": False}
XML = BARE | {"open": "", "comma": "", "close": "", "quotes": [""], "escapes": False, "nested": {}}
XML |= {"before_key": "<parameter=", "after_key": ">\n", "after_value": "\n</parameter>\n"}
CALL = BARE | {"open": "(", "comma": ", ", "close": ")", "after_key": "=", "true": ["True"]}
CALL |= {"quotes": ['"', "'"], "nested": {}}
# Each with a text that satisfies it.
COMPOSED = {
    "xml": (
        arguments(XML),
        '<parameter=city>\n"A"\n<b>\n</parameter>\n<parameter=Metric>\ntrue\n</parameter>\n'
        '<parameter=days>\n[1, 2]\n</parameter>\n<parameter=at>\n{"x": "y"}\n</parameter>\n',
    ),
    "token-quotes": (
        arguments(BARE | {"quotes": ["<|end|>"], "escapes": False, "sorted": True}),
        '{at:{x:<|end|><|end|>},city:<|end|>"A"\n<|end|>,days:[1,2],Metric:false}',
    ),
    "call": (arguments(CALL), """(city='A\\'s "', Metric=True, days=[], at={"x": "y"})"""),
    "triggered": (
        {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag("<f=a>", text("1"), "</f>")]},
        "So <g> <f=a>1</f> and <f=a>1</f>.",
    ),
    "separated": (
        {"type": "tags_with_separator", "separator": ",", "tags": [tag("(", ANY_TEXT, [")", "]"])]},
        "(a,(),(]",
    ),
    "channels": (
        {
            "type": "sequence",
            "elements": [
                {"type": "optional", "content": tag("<|end|>think", ANY_TEXT, "<|end|>")},
                {"type": "repeat", "min": 2, "max": 3, "content": text("ab")},
                {"type": "or", "elements": [text("!"), {"type": "choice", "choice": ["?", "."]}]},
            ],
        },
        "<|end|>think <|en<|end|>abab?",
    ),
}


def is_valid(schema, value):
    validator = jsonschema.validators.validator_for(schema)
    return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(value)


class Follower:
    """Talks to the follow-rules program."""

    def __init__(self, program, tokenizer):
        self.program, self.tokenizer = program, tokenizer

    @staticmethod
    def start(build_folder, tokenizer_folder):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return subprocess.Popen([build_folder / "follow-rules", tokenizer_folder], **pipes)

    def follow(self, rule, texts=(), masks=False):
        """Each text may also be a list of ids."""
        encode = self.tokenizer.encode
        ids = [encode(t, add_special_tokens=False).ids if isinstance(t, str) else t for t in texts]
        line = json.dumps({"rule": rule, "texts": ids, "masks": masks})
        print(line, file=self.program.stdin, flush=True)
        return json.loads(self.program.stdout.readline())

    def accepts(self, rule, texts):
        outcome = self.follow(rule, texts)
        assert "error" not in outcome, outcome["error"]
        return [each["accepted"] for each in outcome["texts"]]

    def allowed(self, rule, ids):
        """The tokens that may follow, and whether the rule is satisfied."""
        (outcome,) = self.follow(rule, [ids], masks=True)["texts"]
        assert outcome["allowed"] == len(ids)
        assert "error" not in outcome
        bits = bin(int(outcome["mask"], 16))[:1:-1]
        return [token for token, bit in enumerate(bits) if bit == "1"], outcome["accepted"]
