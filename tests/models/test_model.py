import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.models.providers import read_exchange


@pytest.mark.parametrize("name", ["extra_query", "default_query", "default_headers", "headers"])
def test_a_query_or_headers_cannot_end_up_in_the_body(name):
    with pytest.raises(ek.InputError, match=f"no {name}.*base_url=.*extra_headers=") as caught:
        ek.Model("m", **{name: {"api_key": "secret-1"}})
    assert "secret-1" not in str(caught.value)


def test_nothing_that_is_shown_or_stored_has_a_key():
    model = ek.Model(
        "m",
        base_url="https://me:secret-1@llm.example.com/v1?key=secret-2",
        api_key="secret-3",
        extra_headers={"x-auth": "secret-4", "x-odd": "secret-5"},
        extra_body={"api_key": "secret-6"},
    )
    assert "secret" not in repr([model, model.params, model.to_dict(), model.identity])


def test_models_are_equal_when_they_would_answer_alike():
    model = ek.Model("m", base_url="http://localhost/v1", api_key="a", temperature=0)
    assert model == ek.Model("m", base_url="http://localhost/v1/", api_key="b", temperature=0)
    assert model == ek.Model(**model.to_dict())
    assert model != ek.Model("m", base_url="http://localhost/v1", temperature=1)
    assert model != ek.Model(**model.to_dict(), extra_headers={"x-route": "b"})


@pytest.mark.parametrize(
    "options",
    [{"name": ""}, {"base_url": "localhost:80"}, {"price": 2}, {"client": "x"}, {"timeout": 3}],
)
def test_a_bad_model_is_refused(options):
    with pytest.raises(ek.InputError):
        ek.Model(**{"name": "m", **options})


FIELDS = st.sampled_from(
    [
        "model",
        "choices",
        "message",
        "content",
        "usage",
        "prompt_tokens",
        "error",
        "output",
        "type",
        "text",
        "data",
        "cost",
    ]
)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | FIELDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=10,
)


@pytest.mark.slow
@given(st.dictionaries(FIELDS, JSON) | st.text(), st.sampled_from([200, 500]))
def test_any_body_can_be_read(body, status):
    call = read_exchange({"model": "gpt-4o"}, body, status)
    assert call.columns()["success"] == (call.error is None)
    assert call.error or status == 200
    assert (call.cost("openai")[0] or 0) >= 0
