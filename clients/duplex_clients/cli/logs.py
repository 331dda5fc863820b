"""Log lines for people or for machines. A record's `fields` are its structure."""

import datetime
import json
import logging


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        text, fields = super().format(record), getattr(record, "fields", {})
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": text, **fields})
        return " ".join([time, record.levelname.lower(), text, *(f"{name}={value}" for name, value in fields.items())])


def configure_logs(style: str, level: str) -> None:
    """Only our own logger goes below warnings: libraries log URLs, which can hold prompts and keys."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(as_json=style == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("duplex").setLevel(level.upper())
