"""What a maintainer does on the page."""


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def tick(page, *names):
    """These, and no others."""
    tab(page, "Build")
    if not page.locator("#models details[open]").count():
        page.get_by_text("Configs for tests").click()
    for box in page.locator("#models input:checked").all()[::-1]:
        box.uncheck()
    for name in names:
        page.get_by_label(name, exact=True).check()


def build(page, *names):
    tick(page, *names)
    page.get_by_role("button", name="Compile & publish").click()


def switch_on(page, *labels):
    if not page.locator("#review details[open]").count():
        page.get_by_text("Options", exact=True).click()
    for label in labels:
        page.get_by_label(label).check()


def add(page, **fields):
    tab(page, "Add a model")
    for field in ("model", "prompt", "name", "toml"):
        page.locator(f"[data-field={field}]").fill(fields.get(field, ""))
    page.get_by_role("button", name="Save").click()


def is_on_screen_near(notice, button):
    box, size = notice.bounding_box(), notice.page.viewport_size
    gap = max(box["y"] - button["y"] - button["height"], button["y"] - box["y"] - box["height"])
    return (
        gap < 20
        and 0 <= box["y"] <= size["height"] - box["height"]
        and box["x"] + box["width"] <= size["width"]
    )


def confirm(place, action, answer):
    place.get_by_text(action, exact=True).click()
    place.get_by_role("button", name=answer).click()
