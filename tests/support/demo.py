"""Steps on the demo's page."""

import soundfile
from playwright.async_api import expect

from tests.support.audio import joined


def wav(path, *parts):
    soundfile.write(path, joined(*parts), 24_000)
    return path


async def downloaded(page, button):
    async with page.expect_download() as download:
        await page.click(button)
    return await (await download.value).path()


async def start_without_a_microphone(page, url, recording, mode="turn"):
    await page.goto(url)
    await page.select_option("#mode", mode)
    await page.select_option("#source", "file")
    await page.set_input_files("#file", recording)
    await page.click("#call")


async def start_typed(page, url):
    await page.goto(url)
    await page.select_option("#source", "typing")
    await page.click("#call")
    await expect(page.locator("#message")).to_be_focused()


async def send(page, text, field="#message"):
    await page.fill(field, text)
    await page.press(field, "Enter")
