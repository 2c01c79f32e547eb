"""No request ends in a traceback. The client raises whatever the server fails to handle."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from meshplan.web import budget, plan_question
from meshplan.web.app import create_app

DESCRIPTION = create_app().openapi()
SCHEMA = schemathesis.openapi.from_dict(DESCRIPTION)
SCENE = {"model": "llama-3.2-1b", "hardware": "h100", "chips": 4, "seq_len": 1024, "batch": 8}
ODD = [None, True, -1, 0, 1, 2, 3, 8, 1e-300, 0.5, 2**20, 2**24, 10**30, 1e308, float("nan"), [], {}]
ODD += ["", "4Ki", "1e999", "fp8", "zbv", "tpu-v5p", "maxtext", "moe", "days", "<b>\ud800\0"]
QUICK = settings(max_examples=settings().max_examples, suppress_health_check=list(HealthCheck))


def keys_of(schema, path=(), depth=3):
    """The path to every key that the description names."""
    if "$ref" in schema:
        schema = DESCRIPTION["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from keys_of(option, path, depth)
    for key, inner in schema.get("properties", {}).items() if depth else ():
        yield (*path, key)
        yield from keys_of(inner, (*path, key), depth - 1)


def mutations(body, paths):
    """A sound body with a few odd values, which gets further in than one made from nothing."""

    def apply(changes):
        result = json.loads(json.dumps(body))
        for (*parents, key), value in changes:
            owner = result
            for parent in parents:
                owner[parent] = dict(owner[parent]) if isinstance(owner.get(parent), dict) else {}
                owner = owner[parent]
            owner[key] = value
        return result

    return st.lists(st.tuples(st.sampled_from(sorted(set(paths))), st.sampled_from(ODD)), max_size=2).map(
        apply
    )


def post(client, path, body):
    return client.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})


@pytest.mark.parametrize("name", ["estimate", "plan", "budget"])
def test_requests_generated_from_the_description(client, name):
    @settings(QUICK, max_examples=QUICK.max_examples // 5)
    @given(SCHEMA[f"/api/v1/{name}"]["POST"].as_strategy())
    def check(case):
        checks = [
            schemathesis.checks.not_a_server_error,
            status_code_conformance,
            response_schema_conformance,
        ]
        case.validate_response(post(client, case.path, case.body), checks=checks)

    check()


@pytest.mark.parametrize("name", ["estimate", "plan", "budget"])
def test_odd_values_in_the_documented_example(client, name):
    path = f"/api/v1/{name}"
    content = DESCRIPTION["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    example, operation = content["example"], SCHEMA[path]["POST"]
    answer = post(client, path, example)
    assert answer.status_code == 200
    operation.validate_response(answer)
    if "model" in example:  # as a shape, so that its keys can be changed too
        example = example | {"model": post(client, "/page/plan", SCENE).json()["job"]["model"]}

    @QUICK
    @given(mutations(example, keys_of(content["schema"])))
    def check(body):
        assert post(client, path, body).status_code in (200, 400, 422)

    check()


@pytest.mark.parametrize(
    ("path", "question"), [("/page/plan", plan_question.Question), ("/page/budget", budget.Question)]
)
def test_odd_values_in_a_link(client, path, question):
    sound = {key: value for key, value in SCENE.items() if key in question.model_fields}

    @QUICK
    @given(mutations(sound, [(key,) for key in question.model_fields]))
    def check(body):
        assert post(client, path, body).json().keys() & {"error", "facts"}

    check()
