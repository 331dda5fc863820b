"""Real Chromium, with a WAV file for its microphone."""

import contextlib

from playwright.async_api import async_playwright, expect

from tests.support.audio import require_program

expect.set_options(timeout=30_000)


@contextlib.asynccontextmanager
async def launched(microphone=None, flags=()):
    """With no `microphone`, permission for one is refused."""
    arguments = ["--use-fake-device-for-media-stream", "--disable-background-networking", "--no-proxy-server", *flags]
    if microphone:
        arguments += ["--use-fake-ui-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"]
    else:
        arguments += ["--deny-permission-prompts"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require_program("chromium"), args=arguments)
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def new_page(browser, servers=1, **options):
    """One that has nothing stored. Fails if it throws, or calls more than `servers`."""
    faults, hosts = [], set()
    async with await browser.new_context(**options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield await context.new_page()
    assert not faults and len(hosts) <= servers


@contextlib.asynccontextmanager
async def browsing(microphone=None, flags=(), servers=1, **options):
    """A page in a browser of its own."""
    async with launched(microphone, flags) as browser, new_page(browser, servers, **options) as page:
        yield page
