"""Filling in a page's form as a browser would."""

from html.parser import HTMLParser


class _Controls(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self._select, self._textarea = {}, None, None

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        name, kind = attrs.get("name"), attrs.get("type")
        if tag == "input" and name and kind not in ("submit", "search", "file"):
            ticked = kind != "checkbox" or "checked" in attrs
            value = attrs.get("value", "on" if kind == "checkbox" else "")
            self.values[name] = value if ticked else self.values.get(name, [])
        elif tag == "textarea":
            self._textarea, self.values[name] = name, ""
        elif tag == "select":
            self._select, self.values[name] = name, []
        elif tag == "option" and self._select and "selected" in attrs:
            self.values[self._select] = attrs["value"]

    def handle_data(self, data):
        if self._textarea:
            self.values[self._textarea] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._textarea = None
        if tag == "select":
            self._select = None


def values_in(page):
    """Every control on the page, with what it holds at first."""
    controls = _Controls()
    controls.feed(page.text)
    controls.values.pop("csrfmiddlewaretoken", None)
    return controls.values


def submit(client, url, /, **typed):
    return client.post(url, values_in(client.get(url)) | typed)
