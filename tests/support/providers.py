"""The rules of other people's chat services, for `chat_server`. Their words are as their users have reported them."""

import re


class Provider:
    def __init__(self):
        self.bodies = []
        self.fields = {}  # in each chunk
        self.pages = {}

    def refusal(self, body, http):
        """The body of a 400, or None."""

    def attached(self, number):
        """Fields for that call of an answer, from 1."""
        return {}


def calls_in(body):
    return [call for message in body["messages"] for call in message.get("tool_calls", ())]


class OpenAI(Provider):
    """GPT-5.6, on Azure if it has an `api_version`."""

    def __init__(self, api_version=None):
        super().__init__()
        self.api_version = api_version

    def refusal(self, body, http):
        words = next(self.faults(body, http), None)
        return words and {"error": {"message": words, "type": "invalid_request_error", "code": None}}

    def faults(self, body, http):
        functions = [each["function"] for each in body.get("tools", ())]
        if http.query_params.get("api-version") != self.api_version:
            yield "Missing api-version."
        if "max_tokens" in body:
            yield "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        if body.get("temperature", 1) != 1:
            yield "Unsupported value: 'temperature' does not support 0 with this model."
        if "chat_template_kwargs" in body:
            yield "Unknown parameter: 'chat_template_kwargs'."
        if functions and body.get("reasoning_effort") != "none":
            yield (
                "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
            )
        for function in [*functions, *(call["function"] for call in calls_in(body))]:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", function["name"]):
                yield "Invalid 'function.name': string does not match pattern."
        for function in functions:
            if "properties" not in function["parameters"]:
                yield f"Invalid schema for function '{function['name']}': object schema missing properties."
            if any(each == {"type": "array"} for each in function["parameters"]["properties"].values()):
                yield f"Invalid schema for function '{function['name']}': array schema missing items."
        if any(call.keys() - {"id", "type", "function"} for call in calls_in(body)):
            yield "A tool call has a field that was meant for another service."


class Gemini(Provider):
    """Gemini 3 signs the first of an answer's calls. Since the user last spoke, each message of calls needs that."""

    def __init__(self):
        super().__init__()
        self.signatures = ["skip_thought_signature_validator"]

    def attached(self, number):
        if number > 1:
            return {}
        self.signatures.append(f"signature-{len(self.signatures)}")
        return {"extra_content": {"google": {"thought_signature": self.signatures[-1]}}}

    def refusal(self, body, http):
        words = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.' if "seed" in body else None
        for message in reversed(body["messages"]):
            if message["role"] == "user":
                break
            if any(signature_of(first) not in self.signatures for first in message.get("tool_calls", ())[:1]):
                words = "Function call is missing a thought_signature in functionCall parts."
        return words and [{"error": {"code": 400, "message": words, "status": "INVALID_ARGUMENT"}}]


def signature_of(call):
    return call.get("extra_content", {}).get("google", {}).get("thought_signature")


class Ollama(Provider):
    """It refuses nothing. `shown` and `temperature` are what its model is given."""

    def __init__(self, context=4096):
        super().__init__()
        self.fields = {"system_fingerprint": "fp_ollama"}
        self.pages = {"/api/ps": {"models": [{"name": "rules:latest", "context_length": context}]}}

    def refusal(self, body, http):
        def kept(schema):
            inner = {"anyOf": list(map(kept, schema["anyOf"]))} if "anyOf" in schema else {}
            if "properties" in schema:
                inner["properties"] = {name: kept(each) for name, each in schema["properties"].items()}
            return {key: schema[key] for key in ("type", "items", "description", "enum") if key in schema} | inner

        self.shown = [kept(each["function"]["parameters"]) for each in body.get("tools", ())]
        self.temperature = body.get("temperature", 1.0)
