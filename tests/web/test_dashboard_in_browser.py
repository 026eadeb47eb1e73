"""The pages in Chromium, which is `chromium` on the PATH or else $CHROMIUM."""

import logging
import os
import re
import shutil
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import async_playwright, expect
from web_support import MARKUP, TOKEN, approval, fixed, fragile, instant, relay, serving, settled, waits

import actorflow as af
from actorflow import telemetry, workflow
from actorflow.web._pages import runs as runs_page

# So that it reaches for no network of its own accord.
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=30_000)
log = logging.getLogger("browser-test")


@asynccontextmanager
async def browsing():
    """A page that is signed in. It must load nothing from elsewhere, and run no script but the dashboard's."""
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "these tests need Chromium: install it, or name it in $CHROMIUM"
    async with serving() as client, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=[*FLAGS, "--disable-sync"])
        page, problems, root = await (await browser.new_context()).new_page(), [], str(client.make_url("/admin/"))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
        await page.goto(f"{root}?token={TOKEN}")
        assert page.url == root
        yield page, client
        assert problems == []
        await browser.close()


async def shows_as_text(page, selector):
    await expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert await page.locator("main img, main script").count() == 0


@af.remote
async def chatter():
    log.warning(MARKUP)


@workflow.define(name=f"w{MARKUP}")
async def chatty():
    await chatter.options(name=MARKUP).remote()
    return await workflow.receive(MARKUP)


async def test_runs_are_watched_and_steered_by_keyboard_and_markup_stays_text(monkeypatch):
    monkeypatch.setattr(log, "handlers", [telemetry.RunLogHandler()])
    async with browsing() as (page, _):
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        asked = await approval.options(workflow_id=MARKUP, metadata={MARKUP: MARKUP}).start(MARKUP.replace("'", ""))

        # The list changes by itself, under the focus and what is being typed.
        link = page.get_by_role("link", name=MARKUP)
        await page.get_by_label("Since").fill("2")
        await link.focus()
        failed = await settled(await fragile.options(workflow_id="..").start(MARKUP))
        await shows_as_text(page, "td.bad")
        await expect(page.get_by_label("Since")).to_have_value("2")
        await page.keyboard.press("Enter")

        await shows_as_text(page, "h1")
        await shows_as_text(page, ".facts")
        await expect(page.locator("#why")).to_have_text("Waiting for a message on answer")
        await expect(page.locator("#published")).to_contain_text("<script>")
        await page.locator("summary", has_text="2 attempts").press("Enter")
        await page.get_by_role("button", name="Send…").press("Enter")
        await expect(page.get_by_label("Topic")).to_have_value("answer")
        await page.keyboard.press("Tab")
        await page.keyboard.type("yes")
        await page.get_by_role("button", name="Send", exact=True).press("Enter")
        await expect(page.locator("#send .problem")).to_contain_text("not JSON")
        await page.get_by_label("Value").fill('["<b>yes</b>", 12345678901234567890]')
        await page.get_by_role("button", name="Send", exact=True).press("Enter")
        await expect(page.locator("#result pre")).to_have_text("['<b>yes</b>', 12345678901234567890]")
        assert await asked.result() == ["<b>yes</b>", 12345678901234567890]
        await expect(page.locator("details[open] pre")).to_contain_text("<script>")

        await page.get_by_role("link", name="Runs").click()
        await page.get_by_label("Run id").fill("..")
        await page.keyboard.press("Enter")
        await shows_as_text(page, "#error pre")
        fixed.add(failed.id)
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#result pre")).to_have_text("'fixed'")

        queued = await chatty.options(workflow_id="chatty", queue=workflow.Queue(MARKUP)).start()
        await page.get_by_role("link", name="Queues").click()
        await shows_as_text(page, "tbody")
        await page.get_by_role("link", name="Runs").click()
        await page.get_by_role("link", name="chatty").click()
        for part in ("#logs", "#timeline", "#why"):
            await shows_as_text(page, part)
        await page.get_by_role("button", name="Cancel…").click()
        await page.get_by_role("button", name="Cancel the run").click()
        await expect(page.locator("h1 .status")).to_have_text("Canceled")
        assert await queued.status() == "CANCELED"

        for scheme, colour in (("light", "rgb(245, 246, 249)"), ("dark", "rgb(15, 18, 24)")):
            await page.emulate_media(color_scheme=scheme)
            await expect(page.locator("body")).to_have_css("background-color", colour)


async def test_paging_streams_and_other_sites(monkeypatch):
    monkeypatch.setattr(runs_page, "PAGE", 3)
    monkeypatch.setattr(runs_page, "MOST_COUNTED", 4)
    monkeypatch.setattr(runs_page, "ENTRIES", 2)
    async with browsing() as (page, client):
        root, ids = page.url, page.locator("tbody td:first-child")
        for index in range(5):
            await instant.options(workflow_id=f"run-{index}")()
        run = await relay.options(workflow_id="relay").start()
        await page.get_by_role("link", name="4+ Successful").click()
        await expect(ids).to_have_text(["run-4", "run-3", "run-2"])
        await page.get_by_role("link", name="Older").click()
        await expect(ids).to_have_text(["run-1", "run-0"])
        await page.get_by_role("link", name="Clear").click()
        await waits("relay", "say")
        await page.get_by_label("Waiting for").fill("say")
        await page.keyboard.press("Enter")
        await expect(ids).to_have_text(["relay"])

        # The browser's own EventSource rejoins after its connection is cut, and hears each item once.
        await page.evaluate("""() => {
            window.heard = [];
            const source = (window.source = new EventSource("api/run/stream?id=relay&name=said"));
            source.onmessage = (event) => heard.push(JSON.parse(event.data).value);
        }""")
        await run.send("say", "one")
        await page.wait_for_function("() => heard.length === 1")
        for connection in client.server.runner.server.connections:
            connection.force_close()
        await run.send("say", "two")
        await page.wait_for_function("() => heard.length === 2")

        # Another port of this host gets the cookie sent along, and must still be refused.
        async def lure(request):
            form = f'<form method="post" action="{root}api/run/cancel?id=relay"><button>Win</button></form>'
            return web.Response(text=form, content_type="text/html")

        (other := web.Application()).router.add_get("/", lure)
        lured = await page.context.new_page()  # It ends with the browser: closing a page as it navigates can hang.
        async with TestServer(other) as server:
            await lured.goto(str(server.make_url("/")))
        async with lured.expect_response(re.compile("cancel")) as answer:
            await lured.get_by_role("button").click()
        assert (await answer.value).status == 403
        await lured.wait_for_url(re.compile("cancel"))
        await page.bring_to_front()

        await run.send("say", None)
        await page.wait_for_function("() => source.readyState === EventSource.CLOSED")
        assert (await page.evaluate("heard"), await run.status()) == (["one", "two"], "SUCCESSFUL")

        await page.get_by_role("link", name="Clear").click()
        await page.get_by_role("link", name="relay").first.click()
        await expect(page.locator("summary code")).to_have_text(["'two'", "None"])
        await page.get_by_role("link", name="Earlier steps").click()
        await expect(page.locator("summary code")).to_have_text(["'one'"])
