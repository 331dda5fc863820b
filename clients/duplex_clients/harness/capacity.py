"""The most callers that pass."""

from collections.abc import Awaitable, Callable

from duplex_clients.harness.results import Results

MAX_SESSIONS = 4096


async def find_capacity(attempt: Callable[[int], Awaitable[Results]], first: int) -> Results:
    """Doubles until a run does not pass, then halves the gap. Returns the best run, with the search in it."""
    runs: dict[int, Results] = {}
    passed, failed, sessions = 0, MAX_SESSIONS + 1, min(first, MAX_SESSIONS)
    while failed - passed > 1:
        runs[sessions] = await attempt(sessions)
        passed, failed = (sessions, failed) if runs[sessions]["verdict"] == "pass" else (passed, sessions)
        sessions = min(2 * passed, MAX_SESSIONS) if failed > MAX_SESSIONS else (passed + failed) // 2
    best = runs[passed or 1]
    shown = best["charts"]["measure"]
    search = [{"sessions": n, "verdict": run["verdict"], "reasons": run["reasons"]} for n, run in sorted(runs.items())]
    return {
        **best,
        "capacity": passed,
        "capacity_is_lower_bound": failed not in runs or runs[failed]["verdict"] == "invalid",
        "search": search,
        "charts": {**best["charts"], "by_callers": [[n, run[shown]] for n, run in sorted(runs.items()) if run[shown]]},
    }
