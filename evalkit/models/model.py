"""A model, where it is served, and the parameters to call it with."""

import os
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from evalkit.core.credentials import body_without_credentials, public_url
from evalkit.core.errors import InputError
from evalkit.core.values import plain, to_json
from evalkit.models.cache import key_digest, routing
from evalkit.models.prices import LOOPBACK, Price, find_price, provider_of, terms_in
from evalkit.models.providers import provider_named

Api = Literal["openai", "responses", "anthropic", "gemini"]
_NOT_IN_A_BODY = {"extra_query", "default_query", "default_headers", "headers"}


class Model:
    """A model, where it is served, and its parameters. Only the parameters given are sent.

    >>> ek.Model("gpt-5-mini", max_completion_tokens=500)
    >>> ek.Model("claude-sonnet-4-5", api="anthropic")

    Args:
        name: The name that the endpoint knows, or an Azure deployment.
        api: "openai" (chat completions, the default), "responses", "anthropic" or "gemini".
        label: What results call it; by default its name.
        base_url: The endpoint, as the SDK of the API's maker takes it. The default is that SDK's:
            a variable such as `OPENAI_BASE_URL`, else the maker's own.
        api_key: It is never stored or shown. For the default endpoint and for this machine, the
            default is that SDK's variable, such as `OPENAI_API_KEY`.
        client: A client of the openai or anthropic package, sync or async, to call in place of
            `base_url`.
        price: Your own price, for a model that the price list lacks or gets wrong.
        provider: What logs call the provider; by default it is told from the URL.
        extra_headers: HTTP headers for each call. They are never stored.
        extra_body: Request fields whose names clash with these arguments.
        **params: Request fields, such as `temperature=0` or `max_completion_tokens=200`.

    Attributes:
        fields: What each request gets besides the model's name and the messages.
        params: The same, less any credentials: what results store.
    """

    def __init__(
        self,
        name: str,
        *,
        api: Api | None = None,
        label: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        price: Price | None = None,
        provider: str | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **params: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A model needs a name such as 'gpt-5-mini', not {name!r}.")
        if price is not None and not isinstance(price, Price):
            raise InputError(f"price= takes ek.Price(input=..., output=...), not {price!r}.")
        if client is not None and (base_url or api_key or not hasattr(client, "post")):
            raise InputError(
                "client= takes a client of the openai or anthropic package, which has its own "
                "base_url and api_key."
            )
        if "timeout" in params or "messages" in params or "model" in params:
            raise InputError(
                "A Model takes no timeout, messages or model. Give timeout= to run(), "
                "and the messages as a Prompt."
            )
        if misplaced := sorted(params.keys() & _NOT_IN_A_BODY):
            raise InputError(
                f"A Model takes no {misplaced[0]}, which would be sent and stored as a field of "
                "the request. Put a query in base_url=, and headers in extra_headers=."
            )
        is_anthropics = hasattr(client, "messages")
        self.api = provider_named(api or ("anthropic" if is_anthropics else "openai"))
        if client is not None and (
            api == "gemini" or is_anthropics != (self.api.name == "anthropic")
        ):
            raise InputError(f"A {type(client).__name__} cannot call api={api!r}. Leave one out.")
        self.name = name
        self.label = label or name
        self.base_url = None if base_url is None else _check_url(str(base_url))
        self.api_key = api_key
        self.client = client
        self.price = price
        self.extra_headers = dict(extra_headers or {})
        if "response_format" in params:
            params["response_format"] = as_response_format(params["response_format"])
        self.fields: dict[str, Any] = plain({**params, **(extra_body or {})})
        self.params = body_without_credentials(self.fields)
        self._provider = provider

    @property
    def url(self) -> str:
        """The base URL that calls go to. It may hold credentials: show `endpoint` instead."""
        if self.client is not None:
            return str(self.client.base_url)
        return self.base_url or self._default_url

    @property
    def endpoint(self) -> str:
        """The base URL without credentials."""
        return public_url(self.url)

    @property
    def provider(self) -> str:
        """What logs call the provider."""
        return self._provider or provider_of(self.endpoint)

    @property
    def has_own_provider(self) -> bool:
        """Whether it was told where it is served, and does not just take the default endpoint."""
        return bool(self._provider or self.base_url or self.client)

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it adds to a request, its key among them, with names in lower case."""
        api = self.api
        if self.client is not None:
            given = {**api.headers(self.client.api_key or "", {}), **self.client.default_headers}
        else:
            environment = self._environment
            keys = (self.api_key, *map(environment.get, api.key_variables))
            custom = (
                line.partition(":") for line in environment.get(api.variables[1], "").split("\n")
            )
            given = api.headers(next(filter(None, keys), "").strip(), environment)
            given |= {name.strip(): value.strip() for name, _, value in custom}
        lowered = {name.lower(): value for name, value in (given | self.extra_headers).items()}
        return {name: value for name, value in lowered.items() if value and isinstance(value, str)}

    @property
    def key_digest(self) -> str:
        """Stands for its API keys."""
        return key_digest(self.url, self._sent)

    @property
    def routing(self) -> str:
        """A digest of the headers and query by which a gateway may choose what answers."""
        # Those that its API needs in any case, such as the organization, belong with the key.
        usual = self.api.headers("", self._environment) if self.client is None else {}
        return routing(self.url, (pair for pair in self._sent if usual.get(pair[0]) != pair[1]))

    @property
    def identity(self) -> str:
        """A text that is equal for models that answer alike, whatever their labels and keys."""
        route = f"{self.endpoint}#{self.routing}".removesuffix("#")
        return to_json([self.name, route, self.params, *self._other_api.values()], sort_keys=True)

    def find_price(self) -> Price | None:
        """Its own price, else today's list price, else None.

        >>> ek.Model("gpt-5-mini").find_price()
        """
        return self.price or find_price(self.name, self.provider, terms=terms_in(self.fields))

    def to_dict(self) -> dict[str, Any]:
        """The settings that may be stored. `Model(**settings)` reads them.

        >>> ek.Model("gpt-5-mini", temperature=0).to_dict()
        """
        return {
            "name": self.name,
            "label": self.label,
            "base_url": self.endpoint if self.base_url or self.client else None,
            "extra_body": self.params,
            **self._other_api,
        }

    @property
    def _other_api(self) -> dict[str, str]:
        return {} if self.api.name == "openai" else {"api": self.api.name}

    @property
    def _default_url(self) -> str:
        return _check_url(os.environ.get(self.api.variables[0]) or self.api.default_url)

    @property
    def _environment(self) -> Mapping[str, str]:
        """The SDK's variables, if they are meant for this host. No other company may get them."""
        host = urlsplit(self.url).hostname or ""
        is_makers = f".{host}".endswith(f".{urlsplit(self.api.default_url).hostname}")
        meant = is_makers or host in (*LOOPBACK, urlsplit(self._default_url).hostname)
        return os.environ if meant else {}

    @property
    def _sent(self) -> list[tuple[str, str]]:
        query = {} if self.client is None else self.client.default_query
        return [*self.headers.items(), *((k, v) for k, v in query.items() if isinstance(v, str))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and (self.label, self.identity) == (
            other.label,
            other.identity,
        )

    def __hash__(self) -> int:
        return hash((self.name, self.label))

    def __repr__(self) -> str:
        shown = {
            **self._other_api,
            "label": None if self.label == self.name else self.label,
            "base_url": self.to_dict()["base_url"],
            **self.params,
        }
        options = "".join(f", {key}={value!r}" for key, value in shown.items() if value is not None)
        return f"Model({self.name!r}{options})"


def as_model(model: Model | str) -> Model:
    """A Model from itself or from its name."""
    return model if isinstance(model, Model) else Model(model)


def as_response_format(given: Any) -> Any:
    """The `response_format` of a request, from itself or from a pydantic class."""
    if not isinstance(given, type):
        return given
    if not hasattr(given, "model_json_schema"):
        raise InputError(f"response_format= takes a dict or a pydantic class, not {given!r}.")
    from openai import pydantic_function_tool

    schema = pydantic_function_tool(given)["function"]["parameters"]
    return {
        "type": "json_schema",
        "json_schema": {"name": given.__name__, "schema": schema, "strict": True},
    }


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("A base URL looks like https://host/v1 or http://127.0.0.1:8080/v1.")
    return url
