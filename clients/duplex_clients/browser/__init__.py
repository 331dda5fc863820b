"""The demo page: plain files that the server hands out as they are."""

from pathlib import Path

DEMO = Path(__file__).with_name("static")
