"""One way to drive Chromium, through Playwright, and Firefox, through Marionette."""

import base64
import shutil
import socket
import time
from contextlib import contextmanager

import pytest

_WAIT_SECONDS = 20
_HEIGHT = 800
# Marionette's own defaults turn off updates and most telemetry. With these no host can be reached.
_FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}


class Page:
    """Selectors are CSS. An action goes to the first match that is shown and holds `text`."""

    _SHOWN = "[...document.querySelectorAll(args[0])].filter(each => each.checkVisibility())"

    def texts(self, selector):
        """Of the matches that are shown, as they read."""
        found = self.run(f"{self._SHOWN}.map(each => each.innerText ?? each.textContent)", selector)
        return [" ".join(text.split()) for text in found]

    def until(self, expression, *args):
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self.run(expression, *args):
            assert time.monotonic() < deadline, f"never true: {expression}"
            time.sleep(0.02)

    def follow(self, selector, text=""):
        """Open a link to another page."""
        target = self.run(f"{self._first}.href", selector, text)
        self.click(selector, text)
        self._wait_for(target)

    def click(self, selector, text=""):
        self._element(selector, text).click()

    @property
    def scrolls_sideways(self):
        return self.run("document.documentElement.scrollWidth > innerWidth")

    @property
    def _first(self):
        return f"{self._SHOWN}.find(each => each.textContent.includes(args[1]))"


class Chromium(Page):
    def __init__(self, browser):
        self._page, self._faults = browser.new_page(offline=True), []
        self._page.set_default_timeout(1000 * _WAIT_SECONDS)
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            self._page.on(event, lambda fault: self._faults.append(fault))
        self._page.on("request", lambda r: r.url.startswith("file:") or self._faults.append(r.url))

    def open(self, path, fragment=""):
        self._page.goto(path.as_uri() + fragment)

    def back(self):
        self._page.go_back()

    def reload(self):
        self._page.reload()

    def run(self, expression, *args):
        """The value of some JavaScript, which may use `args`."""
        return self._page.evaluate(f"args => {expression}", list(args))

    def press(self, selector, text=""):
        """With the keyboard's Enter."""
        self._element(selector, text).press("Enter")

    def fill(self, selector, value):
        self._element(selector).fill(value)

    def choose(self, selector, label):
        self._element(selector).select_option(label=label)

    def resize(self, width):
        self._page.set_viewport_size({"width": width, "height": _HEIGHT})

    def prefer_dark(self):
        self._page.emulate_media(color_scheme="dark")

    def pdf(self):
        return self._page.pdf(format="A4", margin=dict.fromkeys(("left", "right"), "1cm"))

    def screenshot(self):
        return self._page.screenshot(full_page=True)

    def close(self):
        """Any console message, dialog or request that was not for a file."""
        self._page.close()
        return self._faults

    def _element(self, selector, text=""):
        found = self._page.evaluate_handle(f"args => {self._first}", [selector, text]).as_element()
        assert found, f"no {selector} with '{text}' is shown"
        return found

    def _wait_for(self, url):
        self._page.wait_for_url(url)


class Firefox(Page):
    _SCHEME = "layout.css.prefers-color-scheme.content-override"

    def __init__(self, browser):
        self._browser = browser
        self._in_window(f"Services.console.reset(); Services.prefs.setIntPref('{self._SCHEME}', 1)")
        self.resize(1280)

    def open(self, path, fragment=""):
        self._browser.navigate(path.as_uri() + fragment)

    def back(self):
        self._browser.go_back()

    def reload(self):
        self._browser.refresh()

    def run(self, expression, *args):
        script = f"const args = arguments; return {expression}"
        return self._browser.execute_script(script, args, sandbox=None)

    def press(self, selector, text=""):
        self._element(selector, text).send_keys("\ue007")

    def fill(self, selector, value):
        self.run(f"{self._first}.select()", selector, "")
        self._element(selector).send_keys(value or "\ue003")

    def choose(self, selector, label):
        options = self._element(selector).find_elements("tag name", "option")
        next(option for option in options if option.get_property("text") == label).click()

    def resize(self, width):
        # A window cannot be as narrow as a phone, but the page within it can.
        self._in_window(f"gBrowser.selectedBrowser.style.width = '{width}px'")
        self.until("innerWidth === args[0]", width)

    def prefer_dark(self):
        self._in_window(f"Services.prefs.setIntPref('{self._SCHEME}', 0)")

    def pdf(self):
        a4 = {"page": {"width": 21, "height": 29.7}, "shrinkToFit": False}
        return base64.b64decode(self._browser._send_message("WebDriver:Print", a4, key="value"))

    def screenshot(self):
        return self._browser.screenshot(format="binary")

    def close(self):
        """Any error in a page's script. A dialog fails the command that follows it."""
        self._browser.navigate("about:blank")
        return self._in_window(
            "return Services.console.getMessageArray()"
            ".filter(each => each.sourceName?.startsWith('file:') && /Error/.test(each.message))"
            ".map(each => each.message)"
        )

    def _element(self, selector, text=""):
        found = self.run(self._first, selector, text)
        assert found, f"no {selector} with '{text}' is shown"
        return found

    def _wait_for(self, url):
        self.until("location.href === args[0] && document.readyState === 'complete'", url)

    def _in_window(self, script):
        with self._browser.using_context("chrome"):
            return self._browser.execute_script(script)


def _program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(
        f"{names[0]} is not on the PATH"
    )


@contextmanager
def chromium(_folder):
    """Gives a function that opens a `Page`."""
    program, api = _program("chromium"), pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        yield lambda: Chromium(browser)


@contextmanager
def firefox(folder):
    program = _program("firefox-esr", "firefox")
    api = pytest.importorskip("marionette_driver.marionette")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    browser = api.Marionette(
        bin=program, port=port, headless=True, prefs=_FIREFOX_OFFLINE, workspace=str(folder),
        gecko_log=str(folder / "firefox.log"), app_args=["-remote-allow-system-access"],
    )  # fmt: skip
    try:
        browser.start_session()
        browser.set_window_rect(width=1300, height=_HEIGHT + 100)
        yield lambda: Firefox(browser)
    finally:
        browser.cleanup()
        browser.instance.profile.cleanup()
