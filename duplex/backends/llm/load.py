"""Chooses where an engine's answers come from: the app's own function, a model on this machine, or a server."""

import json
import logging
from typing import Any

from duplex.backends.llm.base import Chat
from duplex.backends.llm.local import TIMEOUT_S, AppChat, EmbeddedChat
from duplex.backends.llm.remote import RemoteChat
from duplex.errors import DuplexError
from duplex.options import EngineOptions

log = logging.getLogger("duplex")


def load_chat(options: EngineOptions, must_answer: bool) -> Chat | None:
    extra, timeout_s = dict(options.llm_extra), options.llm_timeout_s or TIMEOUT_S
    _check_extra(extra)
    if options.llm_url:
        return RemoteChat(options.llm_url, options.llm_model, options.llm_api_key, extra, options.llm_timeout_s)
    embedded = not options.answerer and (options.llm_model or must_answer)
    template_options = extra.pop("chat_template_kwargs", None) if embedded else None
    if extra:
        log.warning("Without llm_url, these fields of llm_extra have no effect: %s.", ", ".join(extra))
    if embedded:
        return EmbeddedChat(options.llm_model, template_options, timeout_s)
    return AppChat(options.answerer, timeout_s) if options.answerer else None


def _check_extra(extra: dict[str, Any]) -> None:
    try:
        json.dumps(extra, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise DuplexError("invalid_option", f"llm_extra must hold only JSON values: {error}.") from None
    if ours := sorted(extra.keys() & {"model", "messages", "stream", "tools", "tool_choice", "n"}):
        raise DuplexError("invalid_option", f"llm_extra cannot set {', '.join(ours)}, which Duplex sets.")
    for name in ("max_tokens", "max_completion_tokens"):
        if (limit := extra.get(name)) is not None and not (type(limit) is int and limit > 0):
            raise DuplexError("invalid_option", f"{name} in llm_extra must be a whole number above 0.")
    if not isinstance(extra.get("chat_template_kwargs") or {}, dict):
        raise DuplexError("invalid_option", "chat_template_kwargs in llm_extra must be a dict.")
