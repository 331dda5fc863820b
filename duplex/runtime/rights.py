"""What a caller may ask of its call. Every protocol's commands pass through here, so none needs to know the rule."""

from dataclasses import replace

from duplex import commands
from duplex.commands import AddMessage, CallerCommand, CreateResponse, ResponseSettings, Update
from duplex.options import SessionOptions

# A kind of command that is named nowhere in this file is refused.
ALWAYS_ALLOWED = (
    *(commands.Commit, commands.CommitOnly, commands.Clear, commands.SendText, commands.PressKey),
    *(commands.Respond, commands.RespondAtPause, commands.Say, commands.Interrupt, commands.CancelResponse),
    *(commands.AddToolCall, commands.ToolResult),
    *(commands.Played, commands.AwaitReply, commands.Barrier, commands.End, commands.HangUp),
)


def permit(command: CallerCommand, locked: set[str], options: SessionOptions) -> tuple[CallerCommand | None, set[str]]:
    """As much of the command as may be obeyed, and the options that overruled the rest.

    `locked` names those that the server's agent has set.
    """
    match command:
        case Update(changes):
            overruled = {name for name in locked & changes.keys() if changes[name] != getattr(options, name)}
            return Update({name: value for name, value in changes.items() if name not in locked}), overruled
        case AddMessage():
            return (None, {"prompt"}) if "prompt" in locked and _is_instruction(command) else (command, set())
        case ResponseSettings():
            return _permit_settings(command, locked)
        case CreateResponse(settings):
            settings, overruled = _permit_settings(settings, locked)
            return CreateResponse(settings), overruled
    if type(command) not in ALWAYS_ALLOWED:
        raise TypeError(f"There is no rule for whether a caller may send {type(command).__name__}.")
    return command, set()


def _is_instruction(edit: commands.HistoryEdit) -> bool:
    return isinstance(edit, AddMessage) and edit.role not in ("user", "assistant")


def _permit_settings(settings: ResponseSettings, locked: set[str]) -> tuple[ResponseSettings, set[str]]:
    history = settings.history and tuple(edit for edit in settings.history if not _is_instruction(edit))
    changes = {
        "tools": {"tools": (), "tool_choice": "auto"},
        "prompt": {"briefing": "", "instructions": "", "history": history},
    }
    overruled = set()
    for name in locked & changes.keys():
        if (allowed := replace(settings, **changes[name])) != settings:  # type: ignore[arg-type]
            settings = allowed
            overruled.add(name)
    return settings, overruled
