"""What a person sees of a page in the `browser` fixture."""

import signal
from contextlib import contextmanager


def texts(browser, selector):
    """Read in one go, since a live page may change between two commands."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText.trim())"
    return browser.execute_script(script, selector)


def colour_of(browser, words, within="body"):
    """Name the colour of the first visible element whose own text has these words."""
    script = """
        const [words, within] = arguments;
        const own = (e) => [...e.childNodes].some((n) => n.data?.includes(words));
        const found = [...document.querySelectorAll(`${within} *`)]
            .find((e) => own(e) && e.checkVisibility());
        return found && getComputedStyle(found).color.match(/\\d+/g).map(Number);"""
    found = browser.execute_script(script, words, within)
    assert found, f"{words!r} is not shown"
    red, green, blue = found[:3]
    if max(red, green, blue) - min(red, green, blue) < 25:
        return "grey"
    if red > green and red > blue:
        return "amber" if green - blue > 40 else "red"
    return "green" if green > blue else "blue" if green > red else "violet"


def overflow(browser):
    """Return by how many pixels the page is wider than its window."""
    page = "document.documentElement"
    return browser.execute_script(f"return {page}.scrollWidth - {page}.clientWidth")


@contextmanager
def window(browser, width, height=800, scheme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


@contextmanager
def serving_trace(rig, *options):
    """Yield the address and the process of `quire trace ui`, which must end with no traceback."""
    with rig.start("trace", "ui", *options) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.send_signal(signal.SIGINT)
        warnings = process.communicate()[1].splitlines()
        assert [line for line in warnings if "Not verified: " not in line] == []
        assert process.returncode == 0
