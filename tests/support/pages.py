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


def confirm(place, action, answer):
    place.get_by_text(action, exact=True).click()
    place.get_by_role("button", name=answer).click()
